"""Installed copies, away from the checkout. They borrow the dependencies here, so need no network."""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.conftest import BORROWED, ROOT

PACKAGED = ("pyproject.toml", "README.md", "LICENSE", "NOTICE", ".gitignore", "qsabench", "scenarios")
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))
}


def call(*command, cwd, code=0, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=ENVIRONMENT | variables, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("source")
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call(*git, *arguments, cwd=folder, GIT_CONFIG_GLOBAL=os.devnull)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    pytest.importorskip("build")
    # By way of the source archive, as a release is built.
    call(sys.executable, "-m", "build", "--no-isolation", cwd=source, PYTHONPATH=os.pathsep.join(BORROWED))
    return next((source / "dist").glob("*.whl"))


def installed(folder, requirement):
    """The `bin` folder of a new environment that has `requirement`."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    # The .pth files of folders added this way are not read, which leaves an editable qsabench out.
    (packages / "borrowed.pth").write_text("\n".join([*BORROWED, *site.getsitepackages()]))
    python = folder / "bin" / "python"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile")
    call(python, "-m", "pip", "install", "--ignore-installed", *offline, requirement, cwd=folder)
    found = call(python, "-c", "import qsabench; print(qsabench.__file__)", cwd=folder).stdout
    assert Path(found.strip()).is_relative_to(packages)
    return python.parent


@pytest.fixture(scope="module")
def from_wheel(tmp_path_factory, wheel):
    return installed(tmp_path_factory.mktemp("wheel"), wheel)


def attention_trials(programs, folder, *flags, **variables):
    call(programs / "qsabench", "run", "attention", "--blocks", 1, *flags, cwd=folder, **variables)
    (saved,) = (folder / "results").iterdir()
    return json.loads(saved.read_text())["trials"]


def test_the_wheel_has_every_data_file(wheel, source):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    wanted = {
        "qsabench/" + path.relative_to(source).as_posix().removeprefix("qsabench/")
        for path in (*source.glob("qsabench/**/*.*"), *source.glob("scenarios/*"))
        if "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    assert wanted - names == set()
    assert any(name.endswith("/NOTICE") for name in names)


def test_pytest_finds_the_fixture_by_itself(from_wheel, tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(bench):\n    assert callable(bench)\n")
    assert "1 passed" in call(from_wheel / "python", "-m", "pytest", "-q", cwd=tmp_path).stdout


def test_from_a_wheel_with_no_compiler_on_the_path(from_wheel, tmp_path, attention_variants):
    # MLX keeps what it compiled in the temporary folder.
    trials = attention_trials(from_wheel, tmp_path, PATH=str(from_wheel), TMPDIR=str(tmp_path))
    assert [trial["status"] for trial in trials] == ["ok"] * len(attention_variants)
    for trial in trials:
        assert "no C++ compiler" in trial["implementation"] or "kernel" in trial["implementation"]


def test_from_a_git_url(source, tmp_path):
    programs = installed(tmp_path / "environment", f"git+{source.as_uri()}")
    assert [trial["status"] for trial in attention_trials(programs, tmp_path, "--variant", "qkv")] == ["ok"]


@pytest.mark.parametrize("command", [["run", "attention"], ["capture", "a/model", "--out", "c.safetensors"]])
def test_without_a_back_end_the_install_command_is_printed(from_wheel, tmp_path, command):
    # The `mlx` package alone on Linux: its extension module cannot find libmlx.so.
    (tmp_path / "bare" / "mlx").mkdir(parents=True)
    (tmp_path / "bare" / "mlx" / "__init__.py").touch()
    (tmp_path / "bare" / "mlx" / "core.py").write_text("raise ImportError('libmlx.so: cannot open')")
    done = call(from_wheel / "qsabench", *command, cwd=tmp_path, code=2, PYTHONPATH=str(tmp_path / "bare"))
    assert ("pip install mlx" if sys.platform == "darwin" else "pip install 'mlx[cpu]'") in done.stderr
    assert "Traceback" not in done.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and "bare" not in path.parts]
