"""The CPU preparation, cross-compiled for macOS against the headers and the library that a Mac installs."""

import importlib.util
import os
import subprocess
import sys

import mlx.core as mx
import pytest

from qsabench.capture.preparation import Angles, Rope
from qsabench.kernels import native
from qsabench.kernels.prepare import cpu

# The folder `mlx` of the package mlx-metal. .ci/run shows how to get it.
MAC_MLX = os.environ.get("QSABENCH_TESTS_MAC_MLX")

pytestmark = pytest.mark.skipif(
    not (MAC_MLX and importlib.util.find_spec("ziglang")), reason="needs ziglang and QSABENCH_TESTS_MAC_MLX"
)


def complaints(source, folder, *flags):
    """A Mac's linker refuses a library with a symbol that none of the given libraries exports."""
    command = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", *native.FLAGS, "-shared"]
    done = subprocess.run(
        [*command, source, *flags, "-o", folder / "a.dylib"], capture_output=True, text=True
    )
    return done.stderr if done.returncode else ""


def test_the_macs_library_exports_all_that_the_primitive_needs(tmp_path):
    headers = f"-I{MAC_MLX}/include"
    assert not complaints(cpu._PRIMITIVE, tmp_path, headers, f"-L{MAC_MLX}/lib", "-lmlx")
    assert "undefined symbol" in complaints(cpu._PRIMITIVE, tmp_path, headers)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_the_kernel_builds(tmp_path, dtype):
    flags = cpu.macros(mx.zeros((1, 1, 127), dtype), Rope.from_angles(Angles(10_000.0), 1, 126))
    assert not complaints(cpu.SOURCE, tmp_path, *flags)
