"""`qsabench tune` end to end. Configs sleep for very different times, so that no machine can blur them."""

import csv
import json
import re
import shlex
import signal
import subprocess
import sys

import mlx.core as mx
import pytest

import qsabench
from tests.conftest import PATIENCE, ROOT
from tests.jobs.helpers import wait_until

DOC = ROOT / "docs" / "tuning.md"
DEVICE = mx.device_info()["device_name"]
PLATFORM = qsabench.platform_name(DEVICE)
QUICK = ("--budget", 0.2, "--blocks", 8, "--warmup", 1, "--clock", "wall")
BENCHMARK = """
    import itertools, os, signal, time
    import numpy as np, qsabench

    def build(config):
        kind, calls, memory = config["kind"], itertools.count(), []
        with open("built", "a") as log:
            print(kind, file=log)

        def run(x):
            if kind == "crash" or (kind == "late" and next(calls) == 3):
                os.kill(os.getpid(), signal.SIGSEGV)
            if kind == "raise":
                raise ValueError("no <b>good</b>")
            if kind == "spoil" or (kind == "spoil later" and next(calls) >= 3):
                x *= 2
            if kind == "cheat":
                memory[:] = memory if memory and memory[0].shape == x.shape else [x + 1]
                return memory[0].copy()
            time.sleep({"hang": 100, "slow": 0.02, "good": 0.001}.get(kind, 0))
            return x + (2 if kind == "wrong" else 1)

        return run

    def plain(x):
        time.sleep(0.004)
        return x + 1

    @qsabench.benchmark(rows=ROWS)
    def add(rows):
        while rows == 3 and os.path.exists("wait") and os.path.exists("built"):
            time.sleep(0.05)
        return qsabench.Case(inputs=(np.ones(rows),), control=plain, space=qsabench.Space(build, kind=KINDS))
"""


@pytest.fixture
def bench(cli):
    def write(kinds=("slow", "good"), rows=(1, 2)):
        return cli.write("add.py", BENCHMARK.replace("KINDS", repr(kinds)).replace("ROWS", repr(rows)))

    return write


def table_of(cli, name="t.json"):
    return json.loads((cli.folder / name).read_text())


def kinds_of(cli):
    return {key: config["kind"] for key, config in table_of(cli)[PLATFORM].items()}


def test_the_manuals_example_is_tuned_written_and_looked_up(cli):
    text = DOC.read_text(encoding="utf-8")
    benchmark, use = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    cli.write("row_norms.py", benchmark)
    for command in re.findall(r"^qsabench (.*row_norms.*)", text, re.MULTILINE):
        arguments = shlex.split(command.replace("--budget 0.3", "--budget 0.05"))
        if "--audit" not in arguments:
            cli(*arguments)
    assert len(qsabench.read_table(cli.folder / "row_norms.json")) == 4
    check = "\nassert pick.key == 'width_1024_rows_128' and norms.tolist() == [32] * 100"
    subprocess.run([sys.executable, "-c", use + check], cwd=cli.folder, check=True)
    evidence = qsabench.read_result(cli.folder / "row_norms.evidence.json")
    assert evidence.complete
    assert [bool(trial.speedup_ci and trial.tuning["ties"]) for trial in evidence.trials] == [True] * 4


def test_the_best_is_written_beside_other_platforms_and_each_config_is_built_once(cli, bench):
    other = {"nvidia_h200": {"rows_1": {"kind": "theirs", "more": [1]}}}
    cli.write("t.json", json.dumps(other))
    shown = cli("tune", bench(), "--table", "t.json", *QUICK).stdout
    assert table_of(cli) == other | {PLATFORM: {f"rows_{rows}": {"kind": "good"} for rows in (1, 2)}}
    assert (cli.folder / "built").read_text().split() == ["slow", "good"]
    assert '#1 (2 shapes): kind="good"' in shown
    assert cli("report", "t.evidence.json").stdout == shown
    for trial in table_of(cli, "t.evidence.json")["trials"]:
        assert (trial["tuning"]["ties"], len(trial["candidate"]["samples_ms"])) == ([1], 16)


def test_each_fault_costs_one_config(cli, bench):
    kinds = ("crash", "late", "raise", "wrong", "spoil", "spoil later", "cheat", "hang", "good", "slow")
    done = cli("tune", bench(kinds, rows=(5,)), "--table", "t.json", "--timeout", 6 * PATIENCE, *QUICK)
    assert kinds_of(cli) == {"rows_5": "good"}
    rejected = table_of(cli, "t.evidence.json")["trials"][0]["tuning"]["rejected"]
    assert {kinds[each["config"]]: (each["status"], each["crashed"]) for each in rejected} == {
        **dict.fromkeys(("crash", "late", "hang"), ("error", True)),
        **dict.fromkeys(("spoil", "spoil later", "cheat"), ("invalid", False)),
        "raise": ("error", False),
        "wrong": ("mismatch", False),
    }
    assert "<b>good</b>" in done.stderr


def test_a_variants_own_section_is_tuned_and_other_evidence_is_kept(cli, bench):
    cli.write(
        "t.json",
        json.dumps({name: {"rows_1": {"kind": "old"}} for name in ("nvidia_h100", "nvidia_h100_pcie")}),
    )
    for platform in ("NVIDIA H100 PCIe", "other", "other"):
        cli("tune", bench(rows=(1,)), "--table", "t.json", "--platform", platform, *QUICK)
    kinds = {name: section["rows_1"]["kind"] for name, section in table_of(cli).items()}
    assert kinds == {"nvidia_h100": "old", "nvidia_h100_pcie": "good", "other": "good"}
    kept = [table_of(cli, path.name)["tuning"]["platform"] for path in cli.folder.glob("t.evidence*")]
    assert sorted(kept) == ["nvidia_h100_pcie", "other"]


def test_a_config_that_keeps_crashing_is_given_up(cli, bench):
    trials = cli.json("tune", bench(("crash", "good"), (1, 2, 4)), "--table", "t.json", *QUICK)["trials"]
    assert [len(trial["tuning"]["rejected"]) for trial in trials] == [1, 1, 0]


def test_a_shape_without_a_working_config_is_a_finding_and_gets_no_entry(cli, bench):
    done = cli("tune", bench(("wrong", "raise")), "--table", "t.json", *QUICK, code=1)
    assert "No config can be used" in done.stdout
    assert not (cli.folder / "t.json").exists()


def test_a_shape_that_fails_has_all_the_columns_of_the_csv(cli, bench):
    done = cli("tune", bench(("good",), (-1, 2)), "--table", "t.json", *QUICK, "--format", "csv", code=1)
    header, *rows = csv.reader(done.stdout.splitlines())
    assert [len(row) for row in rows] == [len(header)] * 2
    assert [row[header.index("pick")] for row in rows] == ["", 'kind="good"']


def test_a_killed_tuning_resumes_unless_it_changed(cli, bench):
    command = ("tune", bench(rows=(1, 2, 3)), "--table", "t.json", *QUICK)
    evidence, wait = cli.folder / "t.evidence.json", cli.write("wait", "")
    process = cli.start(*command)

    def has_two_shapes():
        assert process.poll() is None
        return evidence.exists() and evidence.read_text().count('"tuned"') >= 2

    wait_until(has_two_shapes)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    wait.unlink()
    before = qsabench.read_result(evidence).trials
    assert "cannot be resumed" in cli.refusal(*command, "--resume", "--platform", "other")
    cli(*command, "--resume")
    assert qsabench.read_result(evidence).trials[:2] == before
    assert list(kinds_of(cli).values()) == ["good"] * 3


def test_a_spent_total_budget_leaves_a_run_to_resume(cli, bench):
    command = ("tune", bench(), "--table", "t.json", *QUICK)
    assert "--resume" in cli.refusal(*command, "--total-budget", 0)
    assert not table_of(cli, "t.evidence.json")["complete"]
    cli(*command, "--total-budget", 1000, "--resume")
    assert len(kinds_of(cli)) == 2


def test_an_audit_names_the_entries_that_lose_or_fail_and_changes_nothing(cli, bench):
    entries = {
        f"rows_{n}": {"kind": kind, "stages": 2} for n, kind in enumerate(("good", "slow", "wrong"), 1)
    }
    cli.write("t.json", json.dumps({"gpu": entries}))
    command = ("tune", bench(rows=(1, 2, 3)), "--audit", "t.json", *QUICK)
    assert f"has no platform {PLATFORM!r}" in cli.refusal(*command)
    shown = " ".join(cli(*command, "--platform", "gpu", code=1).stdout.split())
    assert "loses at 1 of 3 shapes. The entries: rows_2." in shown
    assert "1 shape could not be measured." in shown
    assert "Unused fields: stages." in shown
    assert "The table's config: output has" in shown
    cli(*command, "--platform", "gpu", "--set", "rows=1")
    assert table_of(cli) == {"gpu": entries}


def test_set_narrows_the_space_and_run_sweeps_it(cli, bench):
    cli("tune", bench(), "--table", "t.json", "--set", "kind=slow", "--filter", "*=2]", *QUICK)
    assert kinds_of(cli) == {"rows_2": "slow"}
    ids = [trial["id"] for trial in cli.json("list", "add.py", "--set", "rows=1")["trials"]]
    assert ids == ["add/config[rows=1,kind=slow]", "add/config[rows=1,kind=good]"]


def test_the_built_in_targets(cli):
    cli("tune", "mpp", "--set", "operator=fc1", "--table", "m.json", "--budget", 0.05, "--blocks", 2)
    shape = {"weights": "dense", "outputs": 72, "depth": 576, "tokens": 61}
    pick = qsabench.lookup(cli.folder / "m.json", DEVICE, shape).config
    assert pick == {"variant": "stock"} or {"variant", "tile", "walk"} <= pick.keys()
    stock, *tiles = json.loads((cli.folder / "m.evidence.json").read_text())["tuning"]["configs"]
    assert stock == {"variant": "stock"} and all({"variant", "tile", "walk"} <= each.keys() for each in tiles)
    sizes = ("--set", "intermediate=2048", "--set", "numtokens=8")
    cli("tune", "silu-mul-fp8", *sizes, "--table", "s.json", "--budget", 0.05, "--blocks", 2)
    assert "block_sizes" in table_of(cli, "s.json")[PLATFORM]["intermediate_2048_numtokens_8"]
    trials = cli.json("run", "silu-mul-fp8", *sizes, "--blocks", 2)["trials"]
    assert [(each["variant"], each["status"], each["bytes"]) for each in trials] == [
        (variant, "ok", 5 * 8 * 2048) for variant in ("compiled", "kernel")
    ]


def test_the_reference_table_is_audited_with_our_kernel(cli, reference):
    table, sizes = (
        reference / "silu_mul_fp8_configs.json",
        ("--set", "intermediate=2048", "--set", "numtokens=8"),
    )
    process = cli.start(
        "tune",
        "silu-mul-fp8",
        "--audit",
        table,
        "--platform",
        "nvidia_h100",
        *sizes,
        *QUICK,
        "--out",
        "a.json",
    )
    process.communicate()
    evidence = table_of(cli, "a.json")
    (trial,) = evidence["trials"]
    assert (trial["status"], trial["tuning"]["entry"]["key"]) == ("ok", "intermediate_2048_numtokens_8")
    assert "indexing" in evidence["tuning"]["unused"]


def test_bad_requests_are_refused_before_any_work(cli, bench):
    bench()
    assert "--table FILE" in cli.refusal("tune", "add.py")
    assert "would replace the table" in cli.refusal("tune", "add.py", "--table", "t.json", "--out", "t.json")
    assert "Choose from: slow, good" in cli.refusal(
        "tune", "add.py", "--table", "t.json", "--set", "kind=other"
    )
    cli.write("t.json", json.dumps({PLATFORM: {"rows_x": {}}}))
    for flag in ("--table", "--audit"):
        assert "'rows_x'" in cli.refusal("tune", "add.py", flag, "t.json")
    assert "add/tuned[rows=1]" in cli.refusal(
        "tune", "add.py", "--table", "n.json", "--filter", "add/config*"
    )
    cli.write("t.json", json.dumps({PLATFORM: {"rows_1": {"kind": "good"}}}))
    assert "is not a result" in cli.refusal("run", "add.py", "--out", "t.json")
    assert "would be lost" in cli.refusal("run", "add.py", "--out", cli.write("kernel.py", "x = 1"))
    cli.write("none.py", "import qsabench\nb = qsabench.benchmark()(lambda: qsabench.Case(control=abs))")
    assert "nothing to tune" in cli.refusal("tune", "none.py", "--table", "n.json")
    assert not (cli.folder / "built").exists()
