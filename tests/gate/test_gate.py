"""The real command on small repositories."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from qsabench import InputError
from qsabench.jobs.flags import Flags, make_job
from qsabench.worker.client import WorkerClient
from qsabench.worker.process import Launch
from tests.conftest import BORROWED
from tests.gate.repository import BENCHMARK, WIDE, Repository, kernel, make_environment, rows_of
from tests.jobs.helpers import wait_until

# One file holds both revisions: `edition.HEAD` is what the change flips.
EVERY_CHANGE = """
    import os
    import time

    import mlx.core as mx
    import numpy as np
    import qsabench
    from edition import HEAD

    def case(control, size=8, **more):
        return qsabench.Case(inputs=(np.arange(float(size)),), control=control, **more)

    def waiting(ms):
        def run(x):
            time.sleep(ms / 1e3)
            return x + 1
        return run

    @qsabench.benchmark()
    def speed():
        return case(waiting(1), candidates={"kept": waiting(1), "slowed": waiting(60 if HEAD else 1)})

    @qsabench.benchmark()
    def both_changed():
        return case(lambda x: x + HEAD, candidates={"fused": lambda x: HEAD + x})

    @qsabench.benchmark()
    def loosened():
        tolerance = qsabench.Tolerance(max_abs=10.0 if HEAD else 1e-9)
        return case(lambda x: x + 0, candidates={"fused": lambda x: x + HEAD}, tolerance=tolerance)

    @qsabench.benchmark()
    def reshaped():
        return case(lambda x: x.reshape(2, 4) + 1 if HEAD else x + 1)

    @qsabench.benchmark()
    def many_kinds():
        def run(x):
            kinds = {"half": mx.array(x).astype(mx.bfloat16), "none": x[:0] + 1, "one": x.sum(), "name": "a"}
            return kinds, mx.array(x > 3), mx.array(x).sum() + HEAD
        return case(run)

    @qsabench.benchmark()
    def renamed():
        return case(waiting(0), candidates={"after" if HEAD else "before": waiting(0)})

    @qsabench.benchmark()
    def other_inputs():
        return case(waiting(0), size=9 if HEAD else 8)

    @qsabench.benchmark()
    def broken():
        candidates = {
            "raises": lambda x: x + 1 // (not HEAD),
            "crashes": lambda x: os.abort() if HEAD else x + 1,
            "mended": lambda x: x + 1 // HEAD,
            "never": qsabench.Candidate(waiting(0), skip="Not here."),
        }
        return case(waiting(0), candidates=candidates)

    @qsabench.benchmark()
    def unbuilt():
        assert not HEAD, "no case"
        return case(waiting(0))
"""
PROJECT = {"bench.py": BENCHMARK, "src/project/__init__.py": "", "src/project/kernel.py": kernel(2)}
# No git: what the kernel computes depends on a variable and on the environment's own library.
BY_SETTING = """
    import importlib.util
    import os

    import numpy as np
    import qsabench

    FACTOR = int(os.environ.get("MLX_FACTOR", 1)) + bool(importlib.util.find_spec("other_build"))

    @qsabench.benchmark()
    def work():
        return qsabench.Case(inputs=(np.arange(8.0),), control=lambda x: x * FACTOR)
"""


class TestEveryKindOfChange:
    @pytest.fixture(scope="class")
    @classmethod
    def gated(cls, tmp_path_factory):
        files = {"bench.py": EVERY_CHANGE, "edition.py": "HEAD = 0", "notes.txt": "committed"}
        repository = Repository(tmp_path_factory.mktemp("gate"), files)
        repository.write("notes.txt", "staged")
        repository.git("add", "notes.txt")
        for name, text in {"notes.txt": "edited", "untracked.txt": "mine", "edition.py": "HEAD = 1"}.items():
            repository.write(name, text)
        before = repository.contents()
        return repository, before, repository.json("gate", "bench.py", "--base", "HEAD", *WIDE, code=1)

    @pytest.mark.parametrize(
        ("identifier", "verdict", "fails", "reason"),
        [
            ("speed/slowed", "slower", True, "Its candidate is"),
            ("both_changed/fused", "failed", True, "outputs of its control and candidate changed"),
            ("loosened/fused", "failed", True, "outputs of its candidate changed"),
            ("reshaped/self", "failed", True, "[2, 4] in place of float64 [8]"),
            ("many_kinds/self", "failed", True, "29 in place of 28"),
            ("renamed/before", "missing", True, "--allow-missing"),
            ("renamed/after", "new", False, ""),
            ("other_inputs/self", "changed", True, "inputs differ"),
            ("broken/raises", "failed", True, "ZeroDivisionError"),
            ("broken/raises", "failed", True, "bench.py:"),
            ("broken/crashes", "failed", True, "SIGABRT"),
            ("broken/mended", "unchecked", True, "--allow-base-failure"),
            ("unbuilt/self", "failed", True, "no case"),
        ],
    )
    def test_row(self, gated, identifier, verdict, fails, reason):
        row = rows_of(gated[2])[identifier]
        assert (row["verdict"], row["fails"]) == (verdict, fails)
        assert reason in (row["reason"] or "")
        assert (row["change_pct"] is not None) == (verdict == "slower")

    def test_a_slowdown_is_confirmed_and_spares_its_neighbour(self, gated):
        rows = rows_of(gated[2])
        assert len(rows["speed/slowed"]["arms"]["candidate"]["pair_changes_pct"]) >= 4
        assert rows["speed/slowed"]["change_pct"] > 100
        assert not rows["speed/kept"]["fails"]

    def test_the_whole(self, gated):
        found = gated[2]
        assert (found["passed"], found["paired"], found["skipped"]) == (False, True, ["broken/never"])
        assert found["environment_changes"] == []

    def test_nothing_is_touched_or_left(self, gated):
        repository, before, _ = gated
        assert repository.contents() == before
        assert list(repository.scratch.iterdir()) == []


def test_unchanged_code_passes_and_its_result_renders_again(tmp_path):
    repository = Repository(tmp_path, PROJECT)
    summary, saved = tmp_path / "summary.md", tmp_path / "gate.json"
    done = repository(
        "gate", "bench.py", "--base", "HEAD", *WIDE, "--out", saved, env={"GITHUB_STEP_SUMMARY": str(summary)}
    )
    assert "The gate passed. 1 trial" in done.stdout
    assert "| `work/self` |" in summary.read_text()
    assert str(tmp_path) not in saved.read_text()
    assert json.loads(saved.read_text())["rows"][0]["head"]["equal_fraction"] == 1
    assert repository("report", saved).stdout == done.stdout


def test_nothing_matched_is_no_answer_even_when_missing_is_allowed(tmp_path):
    repository = Repository(tmp_path, PROJECT)
    repository.write("bench.py", BENCHMARK.replace("def work", "def labour"))
    done = repository("gate", "bench.py", "--base", "HEAD", "--allow-missing", "--format", "json", code=2)
    assert "no trial ran on both sides" in done.stderr
    assert not json.loads(done.stdout)["passed"]


def test_a_gate_does_not_pass_when_an_input_changed(tmp_path):
    repository = Repository(tmp_path, PROJECT)
    repository.write("bench.py", BENCHMARK.replace("8.0", "9.0"))
    done = repository("gate", "bench.py", "--base", "HEAD", code=1)
    assert "Its inputs differ in inputs[0]" in done.stdout
    repository("gate", "bench.py", "--base", "HEAD", "--allow-changed")
    assert "says nothing about speed" in " ".join(done.stderr.split())


def test_two_settings_need_no_git(tmp_path):
    repository = Repository(tmp_path)
    repository.write("bench.py", BY_SETTING)
    flags = ["--base-env", "MLX_FACTOR=0", "--head-env", "MLX_FACTOR=2", "--head-env", "TOKEN=hidden-value"]
    found = repository.json("gate", "bench.py", *flags, code=1)
    assert "14 in place of 0" in found["rows"][0]["reason"]
    change = {"field": "precision_environment.MLX_FACTOR", "base": "0", "head": "2"}
    assert found["environment_changes"] == [change]
    assert "hidden-value" not in json.dumps(found)


def test_the_base_can_run_in_another_environment(tmp_path):
    repository = Repository(tmp_path)
    repository.write("bench.py", BY_SETTING)
    python, packages = make_environment(tmp_path / "other")
    (packages / "other_build.py").touch()
    found = repository.json("gate", "bench.py", "--base-python", python, code=1)
    assert "7 in place of 14" in found["rows"][0]["reason"]

    (packages / "libraries.pth").unlink()
    message = repository.refusal("gate", "bench.py", "--base-python", python, "--base-env", "PYTHONPATH=")
    assert f"Is qsabench installed for {python}?" in message


def test_another_environment_is_lent_the_harness_s_plumbing_and_nothing_else(tmp_path):
    python, packages = make_environment(tmp_path / "other")
    (packages / "libraries.pth").unlink()
    folders = [Path(each) for each in reversed(sys.path) if each.endswith("-packages")]
    for library in {each.name: each for folder in folders for each in folder.glob("*")}.values():
        if (
            not library.name.startswith(("wrapt", "lazy_loader", "ml_dtypes", "hypothesis", "__"))
            and library.suffix != ".pth"
        ):
            (packages / library.name).symlink_to(library)
    (tmp_path / "bench.py").write_text("import wrapt, ml_dtypes, hypothesis")
    launch = Launch(str(python), {"PYTHONPATH": os.pathsep.join(BORROWED)})
    with (
        WorkerClient(make_job(str(tmp_path / "bench.py"), Flags()), launch) as client,
        pytest.raises(InputError, match="No module named 'hypothesis'"),
    ):
        client.start()


def test_setup_builds_each_side_from_its_own_files(tmp_path):
    files = {
        "bench.py": BENCHMARK,
        "project/__init__.py": "",
        "kernel.in": kernel(2),
        ".gitignore": "kernel.py",
    }
    repository = Repository(tmp_path, files | {"scenarios/small.toml": 'suite = "../bench.py"'})
    repository.write("kernel.in", kernel(3))
    gate = ("gate", "scenarios/small.toml", "--base", "HEAD")
    build = 'cp kernel.in project/kernel.py && echo "built the $QSABENCH_SIDE"'
    done = repository(*gate, "--setup", build, "--format", "json", code=1)
    assert "21 in place of 14" in json.loads(done.stdout)["rows"][0]["reason"]
    assert "built the base" in done.stderr and "built the head" in done.stderr

    # The head's build is still there, and must not stand in for the base's.
    message = repository.refusal(*gate)
    assert "At the base" in message and "--setup" in message and str(repository.scratch) not in message
    assert "--setup failed for the base with exit code 7" in repository.refusal(*gate, "--setup", "exit 7")
    assert list(repository.scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("number", "during"),
    [
        (signal.SIGINT, "timing"),
        (signal.SIGINT, "setup"),
        (signal.SIGTERM, "setup"),
        (signal.SIGKILL, "timing"),
    ],
)
def test_no_scratch_folder_outlives_the_command(tmp_path, number, during):
    started = tmp_path / "started"
    hang = f"import time\ndef run(x):\n    open({str(started)!r}, 'w').close()\n    time.sleep(600)"
    repository = Repository(tmp_path, PROJECT | {"src/project/kernel.py": hang})
    locked = "mkdir -p locked/inner && chmod 500 locked"
    setup = ["--setup", f"{locked} && touch '{started}' && sleep 600"] if during == "setup" else []
    process = repository.start("gate", "bench.py", "--base", "HEAD", *setup)
    try:
        wait_until(lambda: started.exists() or process.poll() is not None)
        assert list(repository.scratch.iterdir())
    finally:
        process.send_signal(number)
        stderr = process.communicate(timeout=120)[1]
    assert "Traceback" not in stderr
    if number == signal.SIGKILL:
        wait_until(lambda: not list(repository.scratch.iterdir()))
    else:
        assert (process.returncode, list(repository.scratch.iterdir())) == (130, [])
