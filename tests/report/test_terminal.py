import os
import pty
import re
import select
from pathlib import Path

import pytest
from rich.cells import cell_len

from qsabench.report import terminal, words
from qsabench.report.of_comparison import report_of_comparison
from qsabench.result.read import read_saved
from tests.report.awkward import NAMES
from tests.result.made import result, save, trial, untimed


def lines_of(report):
    lines = terminal.render(report).plain.split("\n")
    assert max(map(cell_len, lines)) <= 80
    return lines


def test_the_reference_result(cli, reference):
    shown = cli("report", reference / "m5pro_first_block.json", code=1).stdout
    verdicts = dict(re.findall(r"^(\w+) .* ms .* (\w+) +equal$", shown, re.MULTILINE))
    assert verdicts == dict.fromkeys(["q", "k", "v", "qk"], "inconclusive") | {
        "kv": "slower",
        "qkv": "slower",
    }
    assert shown.count("TypeError") == 1 and "error: 60 trials" in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_a_row_has_times_speedup_drawing_verdict_and_error(report_of):
    trials = [trial("quick", noise=0), trial("slow", 1, 2, noise=0, relative_rmse=2e-7, equal_fraction=0.5)]
    assert lines_of(report_of(result(*trials)))[2:5] == [
        "variant  control  candidate        speedup  slow|fast  verdict   error",
        "quick    2.00 ms    1.00 ms  2.000x ±0.00%      │   ●  faster    equal",
        "slow     1.00 ms    2.00 ms  0.500x ±0.00%  ●   │      slower   2.0e-7",
    ]


def test_a_sweep_is_ranked_with_its_ties(report_of):
    def tile(size, ms):
        own = {"id": f"op/t[tile={size}]", "params": {"tile": size}, "candidate_params": ["tile"]}
        return trial("t", candidate=ms, flops=1e12, **own)

    lines = lines_of(report_of(result(tile(16, 1.5), tile(32, 1.004), tile(64, 1))))
    assert [line.split()[1:3] for line in lines if line.startswith("t ")] == [
        ["64", "1*"],
        ["32", "2*"],
        ["16", "3"],
    ]


def test_identical_errors_appear_once_with_their_count(report_of):
    errors = [untimed(f"v{n}") for n in range(60)]
    text = "\n".join(lines_of(report_of(result(trial(), *errors, untimed("odd", error="KeyError: x")))))
    assert text.count("TypeError") == text.count("KeyError") == 1 and "error: 60 trials" in text


@pytest.mark.parametrize(
    ("settings", "seconds", "advice"),
    [
        ({}, 20.0, "--budget 20"),
        ({"blocks": 16}, 20.0, "--blocks 320"),
        ({}, 2.0, "--blocks 32"),
        ({}, 1.0, "--threshold"),
        ({"blocks": 8}, 58_884.0, "over an hour a trial, and less with a wider --threshold"),
    ],
)
def test_the_inconclusive_name_the_flag_that_would_decide_them(report_of, settings, seconds, advice):
    undecided = trial(verdict="inconclusive", sampling_seconds=1.0, seconds_to_decide=seconds)
    assert advice in report_of(result(undecided, settings=settings)).conclusion


def test_users_text_stays_text(awkward):
    text = "\n".join(lines_of(awkward))
    assert NAMES[0] in text and r"\x1b[2J" in text
    assert not set(text) & set("\x1b\x00\r\u202e")


@pytest.mark.parametrize(
    ("ms", "text"), [(0.0000123, "12.3 ns"), (0.5, "500 µs"), (0.99996, "1.00 ms"), (1234.0, "1.23 s")]
)
def test_durations(ms, text):
    assert words.duration(ms) == text


@pytest.mark.parametrize(
    ("most", "text"),
    [(1.02, "1.000x ±2.0%"), (2.71, "1.00x (0.37 to 2.71)"), (400.0, "1.00x (0.0025 to 400)")],
)
def test_a_lopsided_interval_shows_its_ends(most, text):
    assert words.speedup(1.0, (1 / most, most)) == text


def test_so_does_that_of_a_change_or_a_time():
    assert words.change(12.0, (10.0, 14.5)) == "+12.0% ±2.5%"
    assert words.change(12.0, (-3.0, 171.0)) == "+12.0% (-3 to +171)"
    assert words.change(655.0, (367.0, 1120.0)) == "+655% (+367 to +1120)"
    assert words.time(1.0, (0.5, 2.0)) == "1.00 ms (500 µs to 2.00 ms)"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_has_colour_unless_told_not_to(cli, no_color):
    save(cli.folder / "r.json", result(trial()))
    ours, theirs = pty.openpty()
    environment = {"NO_COLOR": no_color, "TERM": "xterm", "COLUMNS": "80"}
    with cli.start("report", "r.json", stdout=theirs, env=environment) as process:
        shown = b""
        while b"1 faster." not in shown and (process.poll() is None or select.select([ours], [], [], 0)[0]):
            if select.select([ours], [], [], 0.1)[0]:
                shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"1 faster." in shown and (b"\x1b[" in shown) == (not no_color)


def test_a_pipe_gets_plain_text_in_any_encoding_and_warnings_go_aside(cli):
    save(cli.folder / "r.json", result(trial(blocks=3), complete=False))
    done = cli("report", "r.json", env={"PYTHONIOENCODING": "ascii"})
    assert done.stdout.isascii() and not set(done.stdout) & set("\x1b\\")
    assert "incomplete" in done.stdout and "warning" not in done.stdout
    assert done.stderr.startswith("warning: Under 8 blocks")


def test_a_gate_s_times_agree_with_its_change():
    stored = read_saved(Path(__file__).parents[1] / "result/stored/comparison-1.json")
    row = next(each for each in stored.rows if each.arm)
    arm = row.arms[row.arm].model_copy(update={"base_ms": 2.0, "head_ms": 1.7, "change_pct": 10.0})
    rows = [row.model_copy(update={"arms": {row.arm: arm}, "change_pct": 10.0})]
    (shown,) = report_of_comparison(stored.model_copy(update={"rows": rows})).rows()
    assert (shown.cells["base"], shown.cells["head"]) == ("2.00 ms", "2.20 ms")


@pytest.mark.parametrize(("speedup", "is_said"), [(2.0, False), (1.5, True)])
def test_medians_that_disagree_with_the_speedup_are_explained(report_of, speedup, is_said):
    figures = {"verdict": "faster", "speedup": speedup, "speedup_ci": [speedup - 0.1, speedup + 0.1]}
    assert ("trust the speedup" in report_of(result(trial(**figures))).legend) == is_said


def test_a_candidate_that_is_narrow_at_many_sizes_is_warned_of_once(report_of):
    def narrow(name):
        return trial(name, warnings=[{"code": "narrow", "message": f"Wrong in {name}."}])

    found = report_of(result(*map(narrow, ["a[n=1]", "a[n=2]", "b[n=1]"]))).warnings
    assert [(each.message, len(each.ids)) for each in found] == [
        ("Wrong in a[n=1].", 2),
        ("Wrong in b[n=1].", 1),
    ]
