"""An interrupted run loses nothing, and is only carried on unchanged."""

import json
import os
import random
import signal
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from qsabench import InputError, read_result
from qsabench.worker.sources import Sources
from tests.jobs.helpers import QUICK, STEPS, Heard, cut_short, is_unlocked, run, started, wait_until

COMMAND = ("run", "bench.py", *QUICK, "--out", "out.json")


def test_twenty_kills_lose_and_double_nothing(cli):
    cli.write("bench.py", STEPS)
    out, coin, saved = cli.folder / "out.json", random.Random(0), []
    for attempt in range(20):
        # A log each, since a worker can write one more line after its command has died.
        log = f"{attempt}.log"
        # However slow this test is, the run cannot get further than six trials.
        env = {"TRIALS": "125", "STOP_AT": str(len(saved) + 6), "LOG": log}
        process = cli.start(*COMMAND, "--resume", env=env)
        try:
            if trials := coin.randrange(5):
                wait_until(lambda: len(started(cli.folder, log)) >= trials or process.poll())  # noqa: B023
            time.sleep(coin.uniform(0, 0.03 if trials else 0.7))
        finally:
            process.kill()
        assert process.communicate() and process.returncode == -signal.SIGKILL
        measured = started(cli.folder, log)
        assert measured == list(range(len(saved), len(saved) + len(measured)))
        now = read_result(out).trials if out.exists() else []
        assert now[: len(saved)] == saved
        assert len(now) >= len(saved) + len(measured) - 1
        saved = now
    cli(*COMMAND, "--resume", env={"TRIALS": "125"})
    result = read_result(out)
    assert result.complete and len(saved) >= 10 and result.trials[: len(saved)] == saved
    assert [(trial.params["n"], trial.status) for trial in result.trials] == [(n, "ok") for n in range(125)]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_finished_trials_and_no_process(cli, number):
    cli.write("bench.py", STEPS)
    process = cli.start(*COMMAND, env={"STOP_AT": "2"}, start_new_session=True)
    try:
        wait_until((cli.folder / "hanging").exists)
        assert not is_unlocked(cli.folder / "alive")
    finally:
        # To the whole group, as a terminal sends it.
        os.killpg(process.pid, number)
    stdout, stderr = process.communicate(timeout=120)
    wait_until(lambda: is_unlocked(cli.folder / "alive"))
    partial = json.loads((cli.folder / "out.json").read_text())
    assert (partial["complete"], len(partial["trials"]), stdout) == (False, 2, "")
    if number != signal.SIGKILL:
        assert process.returncode == 130 and "--resume" in stderr and "Traceback" not in stderr
        return
    assert "incomplete" in cli("report", "out.json").stdout.lower()
    assert not cli.json("compare", "out.json", "out.json", "--gate", code=1)["passed"]
    resumed = cli.json(*COMMAND, "--resume")
    assert resumed["complete"] and resumed["trials"][:2] == partial["trials"]
    assert started(cli.folder) == [0, 1, 2, 2, 3]


@pytest.fixture
def project(here):
    """A run with one of its two trials done."""
    np.save("x.npy", np.arange(8.0))
    here.write("kernel.cu", "// first")
    here.write("helper.py", "from numpy import abs")
    here.write("late.py", "from numpy import abs")
    here.write(
        "bench.py",
        """
        import importlib.util, sys
        import numpy as np, qsabench, helper

        def first(x):
            import late
            sys.modules["generated"] = importlib.util.module_from_spec(late.__spec__)
            return late.abs(x)

        @qsabench.benchmark()
        def b():
            candidates = {"first": first, "second": helper.abs}
            return qsabench.Case(inputs=(np.load("x.npy"),), control=np.abs, candidates=candidates)
        """,
    )
    assert not cut_short().complete
    return here.folder


def refusal(**options):
    with pytest.raises(InputError, match="cannot be resumed") as caught:
        run(resume=True, **options)
    return str(caught.value)


def test_other_code_is_refused_and_the_file_kept(project):
    before = (project / "out.json").read_bytes()
    names = {"bench.py": "(bench)", "helper.py": "(helper)", "late.py": "(late)", "kernel.cu": "(bench, "}
    for name, named in names.items():
        text = (project / name).read_text()
        (project / name).write_text(text + "\n")
        assert f"the code changed {named}" in refusal()
        (project / name).write_text(text)
    assert (project / "out.json").read_bytes() == before
    assert run(resume=True, measure={"timeout": 100.0}).complete


def test_other_inputs_settings_shard_or_device_are_refused(project):
    assert "settings.seed: 0 -> 1" in refusal(measure={"seed": 1})
    assert "another --shard" in refusal(shard=(1, 2))
    np.save("x.npy", -np.arange(8.0))
    assert "the inputs of b/first changed" in refusal()
    document = json.loads((project / "out.json").read_text())
    device = next(filter(None, map(document["environment"].get, ("cpu", "cuda", "metal"))))
    device["device_name"] = "Another chip"
    (project / "out.json").write_text(json.dumps(document))
    assert "device: Another chip" in refusal()


@pytest.mark.parametrize(
    ("weights", "is_refused"), [("np.load('w.npy')", True), ("np.random.default_rng().random(8)", False)]
)
def test_data_that_is_no_input_shows_in_the_outputs(here, weights, is_refused):
    np.save("w.npy", np.arange(8.0))
    here.write(
        "bench.py",
        f"""
        import numpy as np, qsabench

        @qsabench.benchmark()
        def b():
            w = {weights}
            candidates = {{"first": lambda x: w * x, "second": lambda x: np.multiply(x, w)}}
            return qsabench.Case(inputs=(np.arange(8.0),), control=lambda x: x * w, candidates=candidates)
        """,
    )
    cut_short()
    if is_refused:
        np.save("w.npy", np.arange(8.0) + 1)
        assert "the control of b/first now gives other outputs" in refusal()
        np.save("w.npy", np.arange(8.0))
    assert run(resume=True).complete


def test_a_torn_write_keeps_what_guards_the_resume(project):
    out, helper = project / "out.json", project / "helper.py"
    first = read_result(out).trials[0]
    out.write_bytes(out.read_bytes().removesuffix(b" \n]\n}\n") + b',\n{"id":"b/sec')
    text = helper.read_text()
    helper.write_text(text + "\n")
    assert "the code changed" in refusal()
    helper.write_text(text)
    result = run(resume=True)
    assert result.trials[0] == first and len(json.loads(out.read_text())["trials"]) == 2


def test_code_that_a_library_generates_is_not_a_source(tmp_path, monkeypatch):
    for name in ("numpy.generated_kernel", "own_kernel"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(tmp_path / "kernel.py")))
    assert Sources().current().keys() & {"numpy.generated_kernel", "own_kernel"} == {"own_kernel"}


def test_without_out_the_matching_unfinished_run_is_found(here):
    here.write("bench.py", STEPS)
    heard = Heard()
    first = cut_short(out=None, resume=True, progress=heard)
    assert "nothing to resume" in heard.lines[0]
    cut_short(out=None, measure={"seed": 1})
    resumed = run(out=None, resume=True)
    assert resumed.complete and resumed.trials[0] == first.trials[0]
    assert len(list((here.folder / "results").iterdir())) == 2
    assert "settings.seed" in refusal(out=None)


def test_resuming_an_empty_file_and_then_a_finished_one(here):
    here.write("bench.py", STEPS)
    here.write("out.json", "")
    # JSON has no infinity, which must not look like a change.
    here.write("s.toml", 'suite = "bench.py"\n[tolerance]\nmax_abs = inf')
    assert run("s.toml", resume=True).trials == run("s.toml", resume=True).trials
    assert started(here.folder) == [0, 1, 2, 3]
