import atexit
import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import mlx.core as mx
import pytest
from hypothesis import settings

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
NO_HISTORY = "needs a clone with its history"
# Libraries that this process finds through PYTHONPATH, which processes with another one need too.
BORROWED = [
    str(Path(each).resolve())
    for each in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if each and not Path(each, "qsabench").exists()
]
PYTHONPATH = os.pathsep.join([str(ROOT), *BORROWED])
ON_GPU = mx.default_device() != mx.cpu
# The factor on a short --timeout. A worker's first operations on a GPU can take seconds.
PATIENCE = 3 if ON_GPU else 1

# Otherwise the commands of tests that run side by side would wait for each other's turn on the GPU.
os.environ["QSABENCH_LOCK_FOLDER"] = tempfile.mkdtemp(prefix="qsabench-locks-")
atexit.register(shutil.rmtree, os.environ["QSABENCH_LOCK_FOLDER"], ignore_errors=True)
# Otherwise the first process that uses JAX would take most of the GPU's memory from the others.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _only_gpu_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _only_gpu_skips((yield))


def pytest_itemcollected(item):
    """`make test-quick` leaves out the tests that run the command, by this keyword."""
    if "cli" in getattr(item, "fixturenames", ()):
        item.extra_keyword_matches.add("runs_command")


def _only_gpu_skips(report):
    """CI installs all that it can, so any other skip there would be a test that silently never runs."""
    excuses = ["GPU", NO_HISTORY] if SHARED.is_dir() else ["GPU", NO_HISTORY, "../shared"]
    excused = any(excuse in str(report.longrepr) for excuse in excuses)
    if report.skipped and os.environ.get("QSABENCH_TESTS_STRICT") and not excused:
        report.outcome, report.longrepr = "failed", f"Only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _no_step_summary(monkeypatch):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    """The user's remembered peaks are neither read nor replaced. Models and CUDA kernels stay in use."""
    real, own = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"),
        tmp_path_factory.mktemp("cache"),
    )
    if mx.cuda.is_available():
        (real / "qsabench/cubins").mkdir(parents=True, exist_ok=True)
        (own / "qsabench").mkdir()
        (own / "qsabench/cubins").symlink_to(real / "qsabench/cubins")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(real / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(own))
        yield


@pytest.fixture(autouse=True)
def _no_warnings_from_the_real_card(monkeypatch):
    """Other tests use the GPU too, and a trial would warn of them and of the power that they draw."""
    monkeypatch.setattr("qsabench.machine.nvidia._card", lambda: None)


@pytest.fixture
def exact_float32():
    """By default an NVIDIA GPU and an M5 round a float32 product's operands to TF32. The CPU never does."""
    with mx.stream(mx.cpu):
        yield


@pytest.fixture
def attention_variants():
    """Those of the scenario `attention`, which has 8-bit attention where that has a kernel."""
    from qsabench.kernels.cuda_device import hopper_unavailable

    return ["q", "k", "v", "kv", "qk", "qkv", *([] if hopper_unavailable() else ["int8"])]


@pytest.fixture
def reference():
    if not (SHARED / "reference").is_dir():
        pytest.skip("needs the reference files in ../shared")
    return SHARED / "reference"


class Cli:
    """The real command, in a process of its own and an empty folder."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        return path

    def start(self, *arguments, env=None, **options):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        return subprocess.Popen(
            [sys.executable, "-m", "qsabench", *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": path, **(env or {})},
            encoding="utf-8",
            **{"cwd": self.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )

    def __call__(self, *arguments, code=0, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=600)
        assert "Traceback" not in stderr, stderr
        assert process.returncode == code, f"{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, code, stdout, stderr)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--format", "json", **options).stdout)

    def refusal(self, *arguments, **options):
        """The message of a command that must exit 2."""
        return " ".join(self(*arguments, code=2, **options).stderr.split())


@pytest.fixture
def cli(tmp_path):
    return Cli(tmp_path)


@pytest.fixture
def unfused():
    """Each fused kernel costs the CPU a run of the C++ compiler, so few tests pay for them."""
    from qsabench.jobs.golden.reference.replay import without_cpu_compiler

    with without_cpu_compiler():
        yield
