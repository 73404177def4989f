"""The base reads its own files. What points into the checkout is redirected, and the rest is refused."""

import json
import os
import subprocess
import sys
import zipfile
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from qsabench.base.errors import InputError
from qsabench.base.paths import within
from qsabench.jobs.flags import Flags
from qsabench.jobs.gate.packages import _mlx_partners
from qsabench.jobs.gate.sides import Sides, make_pair
from qsabench.jobs.progress import Progress
from qsabench.worker.requests import list_trials
from qsabench.worker.tree import Tree
from tests.conftest import ROOT
from tests.gate.repository import Repository

# Each case evaluates one expression, and its trial is named after the value.
PROBE = """
    import ctypes, multiprocessing, os, runpy, subprocess, sys
    from pathlib import Path
    import mlx.core as mx, numpy as np, qsabench

    CHECKOUT = {checkout!r}

    def in_child(method):
        with multiprocessing.get_context(method).Pool(1) as pool:
            return pool.apply(Path.read_text, [Path(CHECKOUT, method + ".txt")])

    @qsabench.benchmark(number=range({count}))
    def probe(number):
        return qsabench.Case(control=int, candidates={{str(eval({expressions!r}[number])): int}})
"""
REFUSED = {
    "open(CHECKOUT + '/gain.txt').read()": "gain.txt",
    "runpy.run_path(CHECKOUT + '/kernel.py')": "kernel.py",
    "mx.load(CHECKOUT + '/weights.npy')": "weights.npy",
    "__import__('safetensors').safe_open(CHECKOUT + '/table.safetensors', 'np').keys()": "table.safetensors",
    "os.listdir(CHECKOUT + '/shapes')": "shapes",
    "list(Path(CHECKOUT, 'cases').glob('*.json'))": "cases",
    "in_child('fork')": "fork.txt",
    "in_child('spawn')": "spawn.txt",
    "np.load(CHECKOUT + '/../alias/built.npy')": "built.npy",
    "ctypes.CDLL('build/libouter.so')": "libinner.so",
    "subprocess.run(['cat', CHECKOUT + '/same.txt'])": "same.txt",
    "os.system(f'cat \"{CHECKOUT}/gain.txt\" > /dev/null')": "gain.txt",
    "subprocess.run('true', cwd=CHECKOUT)": "my checkout",
}
ANSWERED = {
    "Path(os.environ['PWD'], 'gain.txt').read_text()": "2",
    "Path(os.environ['GITHUB_WORKSPACE'], 'gain.txt').read_text()": "2",
    "Path('from-setup.txt').read_text()": "22",
    "subprocess.getoutput(sys.executable + ' -P -c \"import kernel; print(kernel.GAIN)\"')": "2",
    "Path(CHECKOUT, 'same.txt').read_text()": "same",
    "len(os.listdir(CHECKOUT + '/fixed'))": "1",
    "sys.path.append(CHECKOUT) or bool(os.listdir(CHECKOUT))": "True",
    "Path(CHECKOUT, 'log.txt').write_text('note')": "4",
    "Path(os.environ['VIRTUAL_ENV'], 'pyvenv.cfg').read_text()": "home",
    "Path(os.environ['HF_HOME'], 'model').read_text()": "model",
    "Path('data/big').read_text() + Path(CHECKOUT, 'data/big').read_text()": "bigbig",
    "Path(os.environ['OLD_TABLE']).read_text()": "old",
}


def compile_library(source, *options):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", *map(str, options)], input=source, text=True, check=True
    )


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """The base's worker, for a checkout in which the gain went from 2 to 3."""
    repository = Repository(tmp_path_factory.mktemp("reads"))
    checkout, expressions = repository.folder, [*REFUSED, *ANSWERED]
    repository.git("init", "-q")
    np.save(checkout / "weights.npy", [2])
    probe = PROBE.format(checkout=str(checkout), count=len(expressions), expressions=expressions)
    repository.commit({"shapes/a.json": "", "fixed/a.json": ""})
    repository.commit({"bench.py": probe, "gain.txt": "2", "same.txt": "same", "kernel.py": "GAIN = 2"})
    files = {"gain.txt": "3", "kernel.py": "GAIN = 3", ".venv/pyvenv.cfg": "home", ".cache/model": "model"}
    files |= dict.fromkeys(["fork.txt", "spawn.txt", "shapes/b.json", "cases/a.json"], "")
    for name, text in (files | {"data/big": "big", "old.json": "old"}).items():
        repository.write(name, text)
    for name in ("weights.npy", "built.npy"):
        np.save(checkout / name, [3])
    mx.save_safetensors(str(checkout / "table.safetensors"), {"gain": mx.array([3])})
    (checkout.parent / "alias").symlink_to(checkout)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(checkout)
        patch.syspath_prepend(checkout)  # As an editable install does.
        patch.syspath_prepend(ROOT)
        for name, path in {"PWD": "", "VIRTUAL_ENV": ".venv", "HF_HOME": ".cache"}.items():
            patch.setenv(name, str(checkout / path))
        patch.setenv("GITHUB_WORKSPACE", str(checkout.parent / "alias"))
        setup = f"cat \"$GITHUB_WORKSPACE/gain.txt\" '{checkout}/gain.txt' > from-setup.txt"
        sides = Sides(
            "HEAD", base_env={"OLD_TABLE": str(checkout / "old.json")}, setup=setup, shared=["data"]
        )
        pair = make_pair("bench.py", Flags(), sides, repository.scratch, Progress())
        # The base's own library, which was linked against one of the checkout's.
        (pair.exported / "build").mkdir()
        inner = checkout / "libinner.so"
        compile_library("int inner(void) { return 3; }", "-o", inner)
        outer = "int inner(void); int outer(void) { return inner(); }"
        compile_library(outer, "-xnone", inner, "-o", pair.exported / "build/libouter.so")
        with pair.base:
            yield lambda expression: pair.base.ask(list_trials, expressions.index(expression))[0].variant


@pytest.mark.parametrize("expression", ANSWERED)
def test_what_can_be_redirected_or_shared_is(base, expression):
    assert base(expression) == ANSWERED[expression]


@pytest.mark.parametrize("expression", REFUSED)
def test_the_rest_is_refused(base, expression):
    with pytest.raises(InputError, match=f"Both sides would .* the same .*{REFUSED[expression]}.*--share"):
        base(expression)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/usr/lib:{a}/lib:{a}/not/built:lib", "/usr/lib:{b}/lib:{b}/not/built:lib"),
        ("-I{a}/include -Wl,-rpath,{a}/lib -O2", "-I{b}/include -Wl,-rpath,{b}/lib -O2"),
        ("file://{a}/lib/ '{a}'", "file://{b}/lib/ '{b}'"),
        ("{a}/elsewhere/libk.so", "{b}/elsewhere/libk.so"),
        ("{a} copy/lib:{a}2:/mnt{a}", "{a} copy/lib:{a}2:/mnt{a}"),
        ("{a}/env/bin:{a}/deps/site-packages", "{a}/env/bin:{a}/deps/site-packages"),
    ],
)
def test_paths_are_found_in_lists_and_flags(tmp_path, text, expected):
    a, b = tmp_path / "my project", tmp_path / "export"
    for folder in (a / "lib", a / "env/conda-meta", b, tmp_path / "my project copy", tmp_path / "disk"):
        folder.mkdir(parents=True)
    (a / "elsewhere").symlink_to(tmp_path / "disk")
    assert Tree(str(b), str(a), str(a)).redirected(text.format(a=a)) == expected.format(a=a, b=b)


def test_paths_are_compared_as_files(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    stat = os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path, **more: stat(str(path).replace("PROJECT", "project"), **more))
        assert str(within(tmp_path / "PROJECT/lib/k.so", tmp_path / "project")) == "lib/k.so"
    assert within(tmp_path / "project/../other", tmp_path / "project") is None


def write_wheel(folder, name, version, files, *requires):
    record = f"{name.replace('-', '_')}-{version}.dist-info"
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requires)]
    files = files | {
        f"{record}/METADATA": "\n".join(["Metadata-Version: 2.1", *fields]),
        f"{record}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{record}/RECORD": "",
    }
    with zipfile.ZipFile(folder / record.replace(".dist-info", "-py3-none-any.whl"), "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def test_base_with_installs_for_the_base_alone(tmp_path):
    repository = Repository(tmp_path)
    write_wheel(tmp_path, "tiles", "1.0", {"tiles.py": "from tile_sizes import GAIN"}, "tile-sizes", "numpy")
    write_wheel(tmp_path, "tile-sizes", "1.0", {"tile_sizes.py": "GAIN = 2"})
    repository.write("tiles.py", "GAIN = 3")
    repository.write(
        "bench.py",
        """
        import numpy as np, qsabench, tiles

        @qsabench.benchmark()
        def work():
            return qsabench.Case(inputs=(np.arange(8.0),), control=lambda x: x * tiles.GAIN)
        """,
    )
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    done = repository(
        "gate", "bench.py", "--base-with", "tiles==1.0", "--format", "json", env=offline, code=1
    )
    found = json.loads(done.stdout)
    assert "21 in place of 14" in found["rows"][0]["reason"] and found["base"] == "this code with tiles==1.0"
    assert subprocess.run([sys.executable, "-c", "import tile_sizes"], capture_output=True).returncode
    assert list(repository.scratch.iterdir()) == []


@pytest.mark.parametrize(
    ("added", "expected"),
    [("mlx", ["mlx-cpu==0.1"]), ("mlx-cpu", ["mlx==0.1"]), ("mlx mlx-cpu", []), ("numpy", [])],
)
def test_mlx_and_its_back_end_go_together(added, expected):
    requires = ['mlx-cuda-13==0.1; extra == "cuda13"', 'mlx-cpu==0.1; extra == "cpu"']
    found = {name: SimpleNamespace(name=name, version="0.1", requires=requires) for name in added.split()}
    assert _mlx_partners(found, ["mlx", "mlx-cpu"]) == expected
