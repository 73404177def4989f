"""However the project is installed, each side imports its own copy. Changed outputs show that it did."""

import json
import shutil
import sys

import pytest

from tests.conftest import ROOT
from tests.gate.repository import BENCHMARK, Repository, kernel, make_environment

# What setuptools installs for a layout that no single path entry can express.
FINDER = """
import sys
from importlib.util import spec_from_file_location

class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return spec_from_file_location(name, {init!r}) if name == "project" else None

sys.meta_path.{place}Finder)
"""


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """The site-packages of a new environment, in which the command then runs."""
    python, folder = make_environment(tmp_path / "environment")
    monkeypatch.setattr(sys, "executable", str(python))
    return folder


def edited_project(tmp_path, package):
    files = {
        "benchmarks/bench.py": BENCHMARK,
        f"{package}/__init__.py": "",
        f"{package}/kernel.py": kernel(2),
    }
    repository = Repository(tmp_path, files)
    repository.write(f"{package}/kernel.py", kernel(3))
    return repository


def assert_sides_differ(repository):
    found = repository.json("gate", "benchmarks/bench.py", "--base", "HEAD", code=1)
    assert "21 in place of 14" in found["rows"][0]["reason"]


@pytest.mark.parametrize("parent", ["src", "python/lib"])
def test_editable_by_path(tmp_path, packages, parent):
    repository = edited_project(tmp_path, f"{parent}/project")
    (packages / "project.pth").write_text(f"{repository.folder / parent}\n")
    assert_sides_differ(repository)


@pytest.mark.parametrize(("package", "place"), [("src/project", "insert(0, "), ("other_name", "append(")])
def test_editable_by_finder(tmp_path, packages, package, place):
    repository = edited_project(tmp_path, package)
    init = str(repository.folder / package / "__init__.py")
    (packages / "project_finder.py").write_text(FINDER.format(init=init, place=place), encoding="utf-8")
    (packages / "project.pth").write_text("import project_finder\n")
    assert_sides_differ(repository)


def test_an_installed_copy_that_both_would_import_is_refused(tmp_path, packages):
    repository = edited_project(tmp_path, "python/project")
    shutil.copytree(repository.folder / "python/project", packages / "project")
    record = packages / "project-1.dist-info"
    record.mkdir()
    (record / "RECORD").write_text("project/__init__.py,,\nproject/kernel.py,,\n")
    (record / "direct_url.json").write_text(json.dumps({"url": repository.folder.as_uri(), "dir_info": {}}))
    message = repository.refusal("gate", "benchmarks/bench.py", "--base", "HEAD")
    assert "Both sides would import the same 'project'" in message and "pip install -e" in message


def test_a_project_that_python_imports_at_its_start_is_refused(tmp_path, packages):
    repository = edited_project(tmp_path, "src/project")
    (packages / "project.pth").write_text(
        f"import sys; sys.path.insert(0, {str(repository.folder / 'src')!r}); import project\n"
    )
    message = repository.refusal("gate", "benchmarks/bench.py", "--base", "HEAD")
    assert "Both sides would import the same 'project'" in message and "--base-python" in message


def test_a_gate_on_qsabench_itself_runs_each_side_s_kernels(tmp_path):
    repository = Repository(tmp_path)
    shutil.copytree(ROOT / "qsabench", repository.folder / "qsabench", ignore=shutil.ignore_patterns("*.pyc"))
    repository.git("init", "-q")
    bench = BENCHMARK.replace("from project", "from qsabench.kernels")
    repository.commit({"benchmarks/bench.py": bench, "qsabench/kernels/kernel.py": kernel(2)})
    repository.write("qsabench/kernels/kernel.py", kernel(3))
    assert_sides_differ(repository)
