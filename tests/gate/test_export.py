"""The base's files, from repositories in the states that CI leaves them in."""

import os
import shutil

import pytest

from qsabench.base.errors import InputError
from qsabench.jobs.gate.export import export
from tests.gate.repository import Repository


@pytest.fixture(autouse=True)
def _local_remotes(monkeypatch):
    settings = {"COUNT": "1", "KEY_0": "protocol.file.allow", "VALUE_0": "always", "GLOBAL": os.devnull}
    for name, value in settings.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    monkeypatch.delenv("GIT_NO_LAZY_FETCH", raising=False)


@pytest.fixture
def new(tmp_path_factory):
    return lambda files=None: Repository(tmp_path_factory.mktemp("repository"), files)


@pytest.fixture
def library(new):
    return new({"tile.h": "old"})


@pytest.fixture
def project(new, library):
    project = new({"bench.py": "", ".gitattributes": "bench.py export-ignore"})
    relative = os.path.relpath(library.folder, project.folder)
    project.git("submodule", "add", "-q", relative, "library")
    project.commit({})
    project.git("tag", "base")
    return project


def exported(repository, warnings=0):
    into = repository.scratch / "base"
    found = export(repository.folder, repository.git("rev-parse", "base"), into, repository.scratch / "index")
    assert len(found) == warnings
    return into


def cloned(origin, new, *options):
    clone = new()
    clone.git("clone", "-q", *options, f"file://{origin.folder}", ".")
    return clone


def bump(project, library):
    library.commit({"tile.h": "new"})
    project.git("submodule", "update", "-q", "--remote")


CHANGES = {
    "bumped": bump,
    "moved": lambda project, _: project.git("mv", "library", "elsewhere"),
    "moved and bumped": lambda project, library: (bump(project, library), project.git("mv", "library", "b")),
    "removed": lambda project, _: project.git("rm", "-q", "library"),
}


@pytest.mark.parametrize("shallow", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_submodule_is_as_the_base_had_it(project, library, new, change, shallow):
    CHANGES[change](project, library)
    project.commit({})
    if shallow:
        project = cloned(project, new, "--recurse-submodules", "--shallow-submodules")
    before, into = project.contents(), exported(project)
    assert (into / "library/tile.h").read_text() == "old" and (into / "bench.py").is_file()
    assert project.contents() == before


def test_a_submodule_of_a_submodule(project, library, new):
    library.git("submodule", "add", "-q", str(new({"inner.h": "inner"}).folder), "inner")
    bump(project, library)
    project.commit({})
    project.git("tag", "-f", "base")
    project.git("rm", "-qf", "library")
    project.commit({})
    assert (exported(cloned(project, new)) / "library/inner/inner.h").read_text() == "inner"


def test_a_submodule_that_the_head_does_without_is_not_fetched(project, library, new):
    shutil.rmtree(library.folder)
    assert list((exported(cloned(project, new)) / "library").iterdir()) == []


def test_a_submodule_that_cannot_be_fetched(project, library, new):
    bump(project, library)
    project.commit({})
    bumped = cloned(project, new, "--recurse-submodules", "--shallow-submodules")
    project.git("rm", "-q", "library")
    project.commit({})
    shutil.rmtree(library.folder)
    with pytest.raises(InputError, match=r"its submodule library at \w+ cannot be fetched"):
        exported(bumped)
    exported(cloned(project, new), warnings=1)


def test_the_base_s_own_attributes_apply(new):
    attributes = "*.txt text eol=crlf\n*.dat filter=loud"
    project = new({".gitattributes": attributes, "a.txt": "a\n", "a.dat": "a", "b.csv": "b\n"})
    project.commit({"tools/loud.sh": "tr a-z A-Z"})
    project.git("tag", "base")
    project.commit({".gitattributes": "", "tools/loud.sh": "cat"})
    project.write(".gitattributes", "*.csv text eol=crlf")
    project.git("config", "filter.loud.smudge", "sh tools/loud.sh")
    into = exported(project)
    assert [(into / name).read_bytes() for name in ("a.txt", "a.dat", "b.csv")] == [b"a\r\n", b"A", b"b\n"]


def test_a_blobless_sparse_clone_fetches_its_files_at_once(new):
    names = [f"kernels/{number}.py" for number in range(20)]
    origin = new({name: name for name in names})
    origin.git("tag", "base")
    origin.commit(dict.fromkeys(names, "new"))
    origin.git("config", "uploadpack.allowFilter", "true")
    clone = cloned(origin, new, "--filter=blob:none", "--sparse")
    into = exported(clone)
    assert [(into / name).read_text() for name in names] == names
    assert len(list(clone.folder.glob(".git/objects/pack/*.pack"))) <= 3


def test_links_lead_to_the_base_s_files_or_out_of_the_project(new):
    project = new({"table.json": "old"})
    project.write("../outside.txt", "outside")
    (project.folder / "absolute").symlink_to(project.folder / "table.json")
    (project.folder / "leaving").symlink_to("../outside.txt")
    project.commit({})
    project.git("tag", "base")
    project.write("table.json", "new")
    into = exported(project)
    assert [(into / name).read_text() for name in ("absolute", "leaving")] == ["old", "outside"]
