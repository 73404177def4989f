"""Exporting the base, and refusing sides that cannot be compared."""

import pytest

from qsabench.base.errors import InputError
from qsabench.jobs.flags import Flags
from qsabench.jobs.gate.sides import Sides, make_pair
from qsabench.jobs.progress import Progress
from tests.gate.repository import Repository


@pytest.fixture
def repository(tmp_path, monkeypatch):
    made = Repository(tmp_path, {"bench.py": "", "small.toml": 'suite = "bench.py"\ncapture = "big.npz"'})
    monkeypatch.chdir(made.folder)
    return made


def pair_of(repository, target, **sides):
    return make_pair(target, Flags(), Sides(**sides), repository.scratch, Progress())


@pytest.mark.parametrize(
    ("target", "sides", "message"),
    [
        ("bench.py", {}, "A gate needs a base"),
        ("bench.py", {"ref": "origin/main"}, "--base origin/main: git knows no such revision.*fetch"),
        ("bench.py", {"ref": "--all"}, "git knows no such revision"),
        ("bench.py", {"base_python": "no/python"}, "--base-python no/python: no such program"),
        ("bench.py", {"base_with": ["--target=."]}, "give a requirement"),
        ("bench.py", {"ref": "HEAD", "shared": ["absent"]}, "--share absent: no such file"),
        ("bench.py", {"ref": "HEAD", "shared": ["."]}, "--share .: no such file or folder inside"),
        ("bench.py", {"ref": "HEAD", "shared": ["bench.py"]}, "the base has its own"),
        ("bench.py", {"base_env": {"A": "1"}, "shared": ["new.py"]}, "--share needs --base"),
        ("new.py", {"ref": "HEAD"}, "new.py does not exist at HEAD"),
        ("absent.py", {"ref": "HEAD"}, "absent.py: no such file"),
        ("attention", {"ref": "HEAD"}, "attention is built in.*could never fail"),
    ],
)
def test_refusals(repository, target, sides, message):
    repository.write("new.py", "")
    with pytest.raises(InputError, match=message):
        pair_of(repository, target, **sides)


def test_a_ref_needs_a_checkout(tmp_path, monkeypatch):
    folder = Repository(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    with pytest.raises(InputError, match=r"needs a git checkout.*--base-env"):
        pair_of(folder, str(folder.write("bench.py", "")), ref="HEAD")


def test_a_broken_scenario_at_the_base_is_named_as_the_base_s(repository):
    repository.commit({"small.toml": "suite ="})
    repository.write("small.toml", 'suite = "bench.py"')
    with pytest.raises(InputError, match=r"^At the base, HEAD: small\.toml is not valid TOML"):
        pair_of(repository, "small.toml", ref="HEAD")


def test_a_capture_outside_git_serves_both_sides(repository):
    capture = repository.write("big.npz", "")
    pair = pair_of(repository, "small.toml", ref="HEAD")
    assert pair.base.job.capture == pair.head.job.capture == str(capture.resolve())
    assert pair.base.job.file.is_relative_to(repository.scratch)
    assert pair.head.job.file == (repository.folder / "bench.py").resolve()
