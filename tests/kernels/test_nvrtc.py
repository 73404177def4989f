"""Compiling CUDA source, which needs no GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from qsabench.kernels import nvrtc

pytestmark = pytest.mark.skipif(nvrtc.missing() is not None, reason="needs NVRTC, the GPU compiler")

# The first thread's import is held when it has chosen a build and has yet to define its names.
TWO_FIRST_COMPILES = """
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from qsabench.kernels import nvrtc

def build(value):
    source = f'extern "C" __global__ void fill(int* out) {{ *out = {value}; }}'
    return nvrtc.cubin(nvrtc.Program("fill", source), "sm_90")

class HoldsTheImport:
    def find_spec(self, name, *_):
        if name == "cuda.core._device":
            sys.meta_path.remove(self)
            second.append(pool.submit(build, 2))
            wait(second, timeout=0.5)

second = []
sys.meta_path.insert(0, HoldsTheImport())
with ThreadPoolExecutor() as pool:
    assert build(1) != second[0].result()
"""


def test_a_thread_may_compile_while_another_imports_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    subprocess.run([sys.executable, "-c", TWO_FIRST_COMPILES], check=True, timeout=120)


def test_programs_compile_in_threads_and_come_back_from_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    path = tmp_path / "fill.cu"
    path.write_text('extern "C" __global__ void KERNEL_NAME(int* out) {\n  *out = VALUE;\n}\n')
    programs = [nvrtc.Program.of([path], {"VALUE": i % 4}) for i in range(8)]
    build = partial(nvrtc.cubin.__wrapped__, architecture="sm_90a")
    with ThreadPoolExecutor(8) as pool:
        cubins = list(pool.map(build, programs))
    assert len({program.name for program in programs}) == len(set(cubins)) == 4

    with pytest.raises(nvrtc.CompileError, match=r"fill\.cu\(2\).*nonsense"):
        build(nvrtc.Program.of([path], {"VALUE": "nonsense"}))
    first, second, *_ = (tmp_path / "qsabench" / "cubins").iterdir()
    first.write_bytes(first.read_bytes()[:500])
    second.write_bytes(second.read_bytes()[::-1])
    assert list(map(build, programs)) == cubins, "a damaged file is compiled again"
    monkeypatch.delattr(nvrtc, "_compile")
    assert list(map(build, programs)) == cubins
