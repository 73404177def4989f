"""The `bench` fixture, in pytest runs of their own."""

import os
import subprocess
import sys

import pytest

from qsabench.result.read import read_result
from tests.conftest import PYTHONPATH

TESTS = """
import numpy as np, pytest

X = np.arange(1.0, 65.0)

@pytest.mark.parametrize("size", [8, 16])
def test_root(bench, size):
    assert bench(np.sqrt, lambda x: np.sqrt(x), X[:size], blocks=8).id == f"test_root/lambda[size={size}]"

@pytest.mark.parametrize("fn", [np.abs])
def test_twice(bench, fn):
    bench(fn, fn, X, blocks=8)
    bench(fn, fn, -X, blocks=8)

def test_wrong(bench):
    bench(np.sqrt, np.cbrt, X, blocks=8)

class TestOther:
    def test_wrong(self, bench):
        bench(np.sqrt, np.sqrt, X, blocks=8)
"""
CRASHING = """
import os, mlx.core as mx, numpy as np, pytest

@pytest.mark.parametrize("dtype", [mx.float16])
@pytest.mark.parametrize("shape", [(2, 4)])
def test_first(bench, shape, dtype):
    bench(np.sqrt, np.sqrt, np.ones(shape), blocks=1)

def test_absent(bench):
    bench(np.sqrt, lambda x: pytest.importorskip("not_there"), np.ones(4))

def test_crash():
    os._exit(1)
"""
UNUSED = """
import sys

def test_nothing_is_loaded():
    loaded = {name for name in sys.modules if name.startswith(("qsabench", "mlx", "numpy", "pydantic"))}
    assert loaded == {"qsabench", "qsabench.pytest_plugin"}
"""


def run(folder, tests, *flags, code):
    (folder / "test_it.py").write_text(tests)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "qsabench.pytest_plugin", *flags],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": PYTHONPATH, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("flags", [(), ("-p", "xdist.plugin", "-n", "1")], ids=["alone", "xdist"])
def test_the_run_ends_with_the_table_and_a_result(tmp_path, flags):
    shown = run(tmp_path, TESTS, "--qsabench-out", "out/r.json", *flags, code=1)
    table = shown.partition("= qsabench =")[2]
    assert "1 failed, 4 passed" in shown and "6 trials" in table and "Saved out/r.json" in table
    assert {trial.id: trial.status for trial in read_result(tmp_path / "out/r.json").trials} == {
        "test_root/lambda[size=8]": "ok",
        "test_root/lambda[size=16]": "ok",
        "test_twice/absolute[fn=absolute]": "ok",
        "test_twice/absolute#2[fn=absolute]": "ok",
        "test_wrong/cbrt": "mismatch",
        "TestOther::test_wrong/sqrt": "ok",
    }


def test_a_workers_crash_loses_nothing_and_tests_of_one_name_are_told_apart(tmp_path):
    (tmp_path / "test_again.py").write_text(CRASHING.partition("def test_absent")[0])
    shown = run(tmp_path, CRASHING, "--qsabench-out", "r.json", "-p", "xdist.plugin", "-n", "1", code=1)
    assert "1 failed, 2 passed, 1 skipped" in shown
    assert {trial.id: trial.status for trial in read_result(tmp_path / "r.json").trials} == {
        "test_again.py::test_first/sqrt[shape=2x4,dtype=float16]": "ok",
        "test_it.py::test_first/sqrt[shape=2x4,dtype=float16]": "ok",
        "test_absent/lambda": "skipped",
    }


def test_a_run_that_does_not_use_it_loads_and_prints_nothing(tmp_path):
    assert "= qsabench =" not in run(tmp_path, UNUSED, code=0)


def test_another_file_is_refused_before_any_test(tmp_path):
    shown = run(tmp_path, TESTS, "--qsabench-out=test_it.py", code=4)
    assert "Choose another --qsabench-out" in shown and (tmp_path / "test_it.py").read_text() == TESTS


def test_advice_that_names_a_flag_says_how_to_follow_it(tmp_path):
    tests = "import numpy as np\ndef test_it(bench): bench(np.sqrt, np.sqrt, np.arange(9.0), blocks=2)"
    assert "to `bench` as the keyword" in run(tmp_path, tests, code=0)
