"""The release as the base of a gate: its kernels, suites and tables run under today's harness."""

import io
import subprocess
import zipfile

import pytest

from qsabench.base.errors import InputError
from qsabench.jobs.flags import Flags, make_job
from qsabench.worker.client import WorkerClient
from qsabench.worker.process import Launch
from tests.conftest import NO_HISTORY, PYTHONPATH, ROOT
from tests.gate.repository import WIDE, make_environment

ORIGINS = """
    import importlib, pkgutil
    import qsabench

    for name in ("kernels", "suites", "tables"):
        package = importlib.import_module(f"qsabench.{name}")
        for module in pkgutil.iter_modules(package.__path__, f"qsabench.{name}."):
            importlib.import_module(module.name)
    qsabench.read_table(importlib.import_module("qsabench.kernels.silu_mul_fp8").__path__[0] + "/table.json")
    parts = ("kernels.source", "suites.attention", "tables.read", "worker.session", "case.case")
    raise ValueError(" ".join(importlib.import_module(f"qsabench.{part}").__file__ for part in parts))
"""


@pytest.fixture(scope="module", params=["f5b8ea0", "befa216"])
def released(request, tmp_path_factory):
    """The Python of an environment that has the release installed, and the package's folder there."""
    done = subprocess.run(
        ["git", "archive", "--format=zip", request.param, "qsabench"], cwd=ROOT, capture_output=True
    )
    if done.returncode:
        pytest.skip(f"{NO_HISTORY}, for commit {request.param}")
    python, packages = make_environment(tmp_path_factory.mktemp("released"))
    with zipfile.ZipFile(io.BytesIO(done.stdout)) as archive:
        archive.extractall(packages)
    return python, packages / "qsabench"


def test_a_built_in_scenario_is_gated_against_it(cli, released):
    choice = ("attention-prepare", "--variant", "qkv", "--set", "tokens=16")
    found = cli.json("gate", *choice, "--base-python", released[0], *WIDE)
    assert found["passed"] and found["rows"]
    assert all(row["base"]["status"] == "ok" and row["change_pct"] is not None for row in found["rows"])


def test_only_the_code_under_test_comes_from_it(cli, released):
    python, package = released
    job = make_job(str(cli.write("bench.py", ORIGINS)), Flags())
    launch = Launch(str(python), {"PYTHONPATH": PYTHONPATH})
    with WorkerClient(job, launch) as client, pytest.raises(InputError) as raised:
        client.start()
    theirs = [package / name for name in ("kernels/source.py", "suites/attention.py", "tables/read.py")]
    ours = [ROOT / "qsabench" / name for name in ("worker/session.py", "case/case.py")]
    assert " ".join(map(str, theirs + ours)) in str(raised.value)
