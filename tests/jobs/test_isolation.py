"""Whatever a candidate does to its process costs one trial."""

import json
import signal
import time

import pytest

from tests.conftest import PATIENCE, Cli
from tests.jobs.helpers import QUICK, is_unlocked, run, wait_until


def test_a_crash_a_hang_and_an_exception_are_three_errors(cli):
    cli.write(
        "bench.py",
        """
        import ctypes, time
        import mlx.core as mx, qsabench

        def crash(x):
            ctypes.CDLL(None).puts(b"last words")
            ctypes.string_at(0)

        def hang(x):
            while True:
                print("still here")
                time.sleep(0.01)

        def fail(x):
            raise ValueError("no such tile")

        @qsabench.benchmark()
        def b():
            candidates = {"crash": crash, "hang": hang, "fail": fail, "good": mx.abs}
            return qsabench.Case(inputs=(mx.random.normal((64,)),), control=mx.abs, candidates=candidates)
        """,
    )
    result = cli.json("run", "bench.py", *QUICK, "--timeout", 6 * PATIENCE, code=1)
    crash, hang, fail, good = result["trials"]
    assert [trial["status"] for trial in result["trials"]] == ["error", "error", "error", "ok"]
    assert "SIGSEGV" in crash["error"] and "last words" in crash["error"]
    assert "in crash" in crash["error_detail"]
    assert f"timed out after {6 * PATIENCE} s" in hang["error"] and "still here" in hang["error"]
    assert "in hang" in hang["error_detail"]
    assert fail["error"] == "ValueError: no such tile"
    assert result["complete"] and good["verdict"] and not crash["verdict"]


@pytest.fixture(scope="module")
def unruly(tmp_path_factory):
    cli = Cli(tmp_path_factory.mktemp("unruly"))
    cli.write(
        "bench.py",
        """
        import ctypes, fcntl, os, signal, subprocess, sys, time
        import mlx.core as mx, numpy as np, qsabench

        def noisy(x):
            print("{from Python")
            ctypes.CDLL(None).puts(b"{from C")
            os.write(1, b"\\xff\\x1b[2J" + b"x" * 200_000 + b"\\n")
            assert sys.stdin.read() == ""
            return np.abs(x)

        def fork_and_crash(x):
            if not os.fork():
                time.sleep(600)
            os.abort()

        def interrupt(x):
            raise KeyboardInterrupt

        def sticky(x):
            mx.arange = None
            raise RuntimeError("an illegal memory access was encountered")

        def after_sticky(x):
            mx.arange(1)
            return np.abs(x)

        def leave_a_child(x):
            alive = open("alive", "w")
            fcntl.flock(alive, fcntl.LOCK_SH)
            subprocess.Popen(["sleep", "600"], pass_fds=[alive.fileno()])
            return np.abs

        @qsabench.benchmark()
        def unbuildable():
            os.abort()

        @qsabench.benchmark()
        def closure():
            x = np.random.randn(64)

            def spoil():
                x[:] = 0
                return np.abs(x)

            def after_spoil():
                assert x.any()
                return np.abs(x)

            return qsabench.Case(
                control=lambda: np.abs(x), candidates={"spoil": spoil, "after_spoil": after_spoil}
            )

        @qsabench.benchmark()
        def b():
            candidates = {
                "noisy": noisy,
                "abort": fork_and_crash,
                "killed": lambda x: os.kill(os.getpid(), signal.SIGKILL),
                "exit": lambda x: sys.exit(0),
                "hard_exit": lambda x: os._exit(0),
                "interrupt": interrupt,
                "sticky": sticky,
                "after_sticky": after_sticky,
                "parent": qsabench.Deferred(leave_a_child),
            }
            return qsabench.Case(inputs=(np.random.randn(64),), control=np.abs, candidates=candidates)
        """,
    )
    done = cli("run", "bench.py", *QUICK, "--format", "json", "--out", "out.json", code=1)
    return cli.folder, done, {trial["variant"]: trial for trial in json.loads(done.stdout)["trials"]}


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ("abort", "SIGABRT"),
        ("killed", "memory ran out"),
        ("exit", "SystemExit"),
        ("hard_exit", "exited with code 0"),
        ("interrupt", "KeyboardInterrupt"),
        ("sticky", "illegal memory access"),
        ("*", "SIGABRT"),
    ],
)
def test_an_error_names_its_cause(unruly, variant, cause):
    trial = unruly[2][variant]
    assert trial["status"] == "error" and cause in trial["error"]


def test_a_fault_does_not_reach_the_next_trial(unruly):
    statuses = {variant: trial["status"] for variant, trial in unruly[2].items()}
    assert statuses["spoil"] == "mismatch"
    assert statuses["after_spoil"] == statuses["after_sticky"] == "ok"


def test_prints_go_to_standard_error_in_moderation(unruly):
    folder, done, trials = unruly
    assert trials["noisy"]["status"] == "ok"
    assert done.stdout == (folder / "out.json").read_text()
    assert "{from Python" in done.stderr and "{from C" in done.stderr
    assert len(done.stderr) < 20_000 and "\x1b" not in done.stderr


def test_a_child_of_the_benchmark_ends_with_the_command(unruly):
    assert unruly[2]["parent"]["status"] == "ok"
    wait_until(lambda: is_unlocked(unruly[0] / "alive"))


def test_a_file_that_crashes_on_import_is_refused(cli):
    cli.write("bench.py", "import os\nos.abort()")
    assert "bench.py could not be loaded. The worker aborted" in cli.refusal("run", "bench.py")


def test_a_pause_past_the_timeout_is_no_hang(cli):
    cli.write(
        "bench.py",
        """
        import os, signal, time
        import numpy as np, qsabench, scipy.special

        def pause_the_command(x):
            time.sleep(0.1)
            os.kill(os.getppid(), signal.SIGSTOP)
            open("paused", "w").close()
            return np.abs

        @qsabench.benchmark()
        def b():
            candidates = {"abs": qsabench.Deferred(pause_the_command)}
            return qsabench.Case(inputs=(np.random.randn(64),), control=np.abs, candidates=candidates)
        """,
    )
    process = cli.start("run", "bench.py", *QUICK, "--timeout", 4 * PATIENCE)
    try:
        wait_until((cli.folder / "paused").exists)
        time.sleep(4 * PATIENCE)
    finally:
        process.send_signal(signal.SIGCONT)
    assert (process.communicate(timeout=120)[0].count("timed out"), process.returncode) == (0, 0)


def test_a_new_worker_that_loads_edited_code_says_so(here):
    here.write(
        "bench.py",
        """
        import os
        import numpy as np, qsabench

        def edit_and_crash(x):
            with open(__file__, "a") as file:
                file.write("# edited")
            os.abort()

        @qsabench.benchmark()
        def b():
            candidates = {"before": np.abs, "edit": edit_and_crash, "after": np.abs}
            return qsabench.Case(inputs=(np.random.randn(64),), control=np.abs, candidates=candidates)
        """,
    )
    warned = ["code_changed" in [each.code for each in trial.warnings] for trial in run().trials]
    assert warned == [False, False, True]


def test_skipping_everything_is_no_finding(cli):
    cli.write(
        "bench.py",
        """
        import qsabench

        @qsabench.benchmark()
        def b():
            raise qsabench.Skip("needs another chip")
        """,
    )
    (trial,) = cli.json("run", "bench.py")["trials"]
    assert (trial["status"], trial["error"]) == ("skipped", "needs another chip")
