import json
import subprocess
from pathlib import Path

import pytest

from qsabench.base.errors import InputError
from qsabench.jobs.history import read_history
from qsabench.jobs.progress import Progress
from qsabench.report import terminal
from qsabench.report.formats import ReportFormat
from qsabench.report.of_history import report_of_history
from tests.commands import call
from tests.report.awkward import awkward_result
from tests.result.made import ENVIRONMENT, result, save, trial, untimed


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(number, *trials, commit=None, name=None, **environment):
    """The files' names and the times of the runs are in the opposite order to the commits."""
    git = {"commit": commit or f"{number:02}" * 20, "committed": "2026-03-01T10:00:00Z", "ancestors": number}
    environment = ENVIRONMENT | {"git": git} | environment
    created = f"2026-04-01T10:{59 - number:02}:00+00:00"
    save(Path(f"runs/{name or 99 - number}.json"), result(*trials, environment=environment, created=created))


def history():
    return read_history([Path("runs")], Progress())


def steps():
    found = {track.id: track.steps for machine in history().machines for track in machine.tracks}
    return {name: [(step.commit[:2], step.found_in) for step in each] for name, each in found.items()}


def test_each_kind_of_step_is_marked_at_its_commit():
    for n in range(12):
        slow, versions = 1.15 if n >= 7 else 1, {"mlx": "0.33" if n >= 7 else "0.32"}
        trials = trial("a", 2, slow), trial("both", 2 * slow, slow), trial("self", slow, slow), trial("b")
        store(n, *trials, versions=versions)
    at = {"op/a": [("07", "speedup")], "op/both": [("07", "time")], "op/self": [("07", "time")], "op/b": []}
    assert steps() == at
    report = report_of_history(history())
    text = " ".join(terminal.render(report).plain.split())
    assert "op/a ▁▁▁▁▁▁▁|▆▆▆▆▆ 1.15 ms 1.739x slower 0707070" in text
    assert "to 1.15 ms (+15.0%)" in text and "versions.mlx: 0.32 -> 0.33" in text
    assert "shared code or the machine" in text and "4 trials: 3 slower, 1 steady." in text
    assert [chart.marks for chart in report.sections[0].charts] == [{7: "0707070"}] * 3 + [{}]


def test_a_stray_time_beside_a_step_is_no_second_step():
    for n in range(16):
        busy = 2 if n == 8 else 1
        store(n, trial("a", 2 * busy, busy * (1.15 if n >= 8 else 1)))
    assert steps() == {"op/a": [("08", "speedup")]}


def test_a_busy_machine_is_no_step_but_a_control_that_changed_is():
    for n in range(16):
        busy = trial("self", 1, 1)
        for side in ("control", "candidate"):
            busy[side]["samples_ms"][1:] = [3.0 if n >= 5 else 1.0] * 31
        store(n, busy, trial("a", 1.5 if n >= 9 else 2))
    assert steps() == {"op/self": [], "op/a": [("09", "speedup")]}


def test_a_machine_that_wanders_or_was_busy_last_night_is_no_step():
    for n in range(12):
        wander, busy = 1.06 if n >= 6 else 1, 1.7 if n == 11 else 1
        trials = trial("self", wander, wander), trial("a", 2, wander), trial("b", 2 * busy, busy)
        store(n, *trials, trial("c", 2, busy))
    assert steps() == {"op/self": [], "op/a": [("06", "speedup")], "op/b": [], "op/c": [("11", "speedup")]}
    store(12, trial("b", 3.4, 1.7))
    assert steps()["op/b"] == [("11", "time")]


def test_a_short_spell_that_slowed_the_control_too_is_the_machines():
    for n in range(20):
        short, long = (1.8 if 8 <= n < end else 1 for end in (13, 14))
        store(n, trial("a", 2 * short, short), trial("b", 2 * long, long), trial("c", 2, short))
    own, shared = [("08", "speedup"), ("13", "speedup")], [("08", "time"), ("14", "time")]
    assert steps() == {"op/a": [], "op/b": shared, "op/c": own}


def test_unlike_machines_are_apart_and_repeats_count_once():
    for n in range(10):
        store(n, trial("self", 1, 1))
        store(n, trial("self", 1, 1), name=f"again/{n}")
        store(n, trial("self", 3, 3), name=f"b{n}", cuda={"device_name": "Card B"})
    found = [(each.results, len(each.tracks[0].points), each.tracks[0].steps) for each in history().machines]
    assert sorted(found) == [(10, 10, []), (20, 10, [])]


def test_edits_and_new_versions_at_one_commit_are_points_of_their_own():
    for n in range(10):
        store(0, trial("self", 1, 1), name=f"a{n}")
    store(0, trial("self", 2, 2), name="b", versions={"mlx": "0.33"})
    assert [step.commit[-3:] for step in history().machines[0].tracks[0].steps] == ["0#2"]
    git = {"commit": "01" * 20, "committed": "2026-03-02T10:00:00Z", "dirty": True}
    for n, ms in enumerate([2, 2, 2, 8]):
        store(1, trial("self", ms, ms, noise=0), name=f"c{n}", git=git, versions={"mlx": "0.33"})
    (row,) = report_of_history(history()).rows()
    assert [row.cells[name] for name in ("latest", "verdict", "at")] == ["8.00 ms", "slower", "0101010+#4"]


def test_what_no_longer_runs_keeps_its_place_and_fails_nothing():
    store(0, untimed("kept"), name="retired", cuda={"device_name": "Card B"})
    store(0, trial("kept", 1, 1), untimed("old", error="ValueError: out of memory"))
    store(1, trial("kept", 1, 1))
    store(2, trial("kept", 1, 1), trial("new", 1, 1))
    rows = list(report_of_history(history()).rows())
    by_label = {row.label: row for row in rows}
    assert [by_label[name].cells["time by commit"] for name in ("op/old", "op/new")] == ["x  ", "  ▁"]
    assert by_label["op/old"].message == "ValueError: out of memory\nIt last ran at 0000000."
    assert not call("report", "runs") and {row.outcome for row in rows} == {"passed"}


def test_git_orders_results_that_recorded_only_their_commit():
    git = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    commits = []
    for n in range(4):
        subprocess.run([*git, "commit", "-qm", str(n), "--allow-empty"], check=True)
        commits.append(subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip())
        store(n, trial(), git={"commit": commits[-1]})
    assert [point.commit for point in history().machines[0].tracks[0].points] == commits


def test_only_a_failure_at_the_latest_commit_is_a_finding(capfd):
    store(0, untimed("fused"))
    store(1, trial())
    save(Path("runs/other.json"), {"name": "no result"})
    assert not call("report", "runs", "--format", "json")
    shown = capfd.readouterr()
    points = json.loads(shown.out)["machines"][0]["tracks"][0]["points"]
    assert [point["status"] for point in points] == ["error", "ok"] and "other.json" in shown.err
    store(2, untimed("fused", "mismatch"))
    assert call("report", "runs") == 1 and "x▁x" in capfd.readouterr().out
    with pytest.raises(InputError, match="not a qsabench result"):
        call("report", "runs/99.json", "runs/other.json")


def test_every_format_takes_results_without_commits_and_keeps_text_as_text():
    for name in ("a", "<b>"):
        save(Path(f"runs/{name}.json"), awkward_result())
    rendered = {each: each.renderer()(report_of_history(history())) for each in ReportFormat}
    assert all(rendered.values()) and "<svg" in rendered["html"]
    assert not any(tag in rendered["html"] for tag in ("<script", "<b>", "<img"))
