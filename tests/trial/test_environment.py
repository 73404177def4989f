import os
import platform
import subprocess

import mlx.core as mx

import qsabench
from qsabench.machine.backend import active_backend
from qsabench.machine.environment import describe_environment


def test_the_machine_and_versions_are_recorded():
    found = describe_environment(None)
    assert (found.platform, found.machine) == (platform.platform(), platform.machine())
    assert [name for name in ("metal", "cuda", "cpu") if getattr(found, name)] == [active_backend()]
    assert found.device_name == mx.device_info()["device_name"]
    assert (found.versions["mlx"], found.versions["qsabench"]) == (mx.__version__, qsabench.__version__)


def test_every_mlx_variable_is_recorded_with_unset_and_zero_apart(monkeypatch):
    for name in describe_environment(None).precision_environment:
        monkeypatch.delenv(name)
    assert describe_environment(None).precision_environment == {}
    variables = {"MLX_ENABLE_TF32": "0", "MLX_NOT_INVENTED_YET": "", "MTL_DEBUG_LAYER": "1"}
    for name, value in (variables | {"HF_TOKEN": "secret"}).items():
        monkeypatch.setenv(name, value)
    assert describe_environment(None).precision_environment == variables


def test_no_host_user_home_or_card_is_named(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "rack7.lab.example")
    info = mx.device_info() | {"uuid": "GPU-5eed", "pci_bus_id": "0000:4c"}
    monkeypatch.setattr(mx, "device_info", lambda: info)
    for name, value in {
        "LOGNAME": "someone",
        "HOME": "/nfs/people/p12",
        "MLX_PTX_CACHE_DIR": "/scratch/someone/ptx_someone",
        "MLX_HOSTFILE": "/nfs/people/p12/hosts.json",
        "MLX_COORDINATOR": "rack7.lab.example:5000,rack7:5001",
    }.items():
        monkeypatch.setenv(name, value)
    found = describe_environment(None)
    for private in ("rack7", "lab.example", "someone", "p12", "5eed", "0000:4c"):
        assert private not in found.model_dump_json()
    assert found.precision_environment["MLX_PTX_CACHE_DIR"] == "..."
    assert found.precision_environment["MLX_HOSTFILE"] == "..."


def test_the_commit_is_recorded_and_whether_tracked_files_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    assert describe_environment(tmp_path).git is None
    (tmp_path / "kernel.py").write_text("1")
    git("init", "-q")
    git("add", ".")
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2026-03-01T12:00:00+02:00")
    git("commit", "-qm", "first")
    (tmp_path / "untracked.json").write_text("{}")
    assert describe_environment(tmp_path).git == {
        "commit": git("rev-parse", "HEAD"),
        "dirty": False,
        "committed": "2026-03-01T10:00:00+00:00",
        "ancestors": 0,
    }
    (tmp_path / "kernel.py").write_text("2")
    assert describe_environment(tmp_path).git["dirty"]


def test_a_machine_without_tools_is_still_described(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert describe_environment(tmp_path).git is None
