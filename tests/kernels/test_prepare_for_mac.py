"""The CPU preparation, cross-compiled for macOS against the headers and the library that a Mac installs."""

import importlib.util
import os
import re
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


def zig(driver, *arguments):
    command = [sys.executable, "-m", "ziglang", driver, "-target", "aarch64-macos", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def compiled(source, folder, *flags):
    done = zig("c++", *native.FLAGS, "-fPIC", *flags, "-c", source, "-o", folder / "object.o")
    assert done.returncode == 0, done.stderr
    return folder / "object.o"


def test_the_macs_library_exports_all_that_the_primitive_needs(tmp_path):
    primitive = compiled(cpu._PRIMITIVE, tmp_path, f"-I{MAC_MLX}/include")

    def missing(*libraries):
        # As C, since zig would take a minute to build the C++ library. Only MLX's symbols are of interest.
        done = zig("cc", "-shared", primitive, *libraries, "-o", tmp_path / "primitive.dylib")
        assert "undefined symbol" in done.stderr, done.stderr
        return re.findall(r"undefined symbol: (\w*3mlx4core\w*)", done.stderr)

    assert len(missing()) > 10
    assert missing(f"{MAC_MLX}/lib/libmlx.dylib") == []


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16, mx.float32], ids=str)
def test_the_kernel_builds(tmp_path, dtype):
    flags = cpu.macros(mx.zeros((1, 1, 127), dtype), Rope.from_angles(Angles(10_000.0), 1, 126))
    assert compiled(cpu.SOURCE, tmp_path, *flags).stat().st_size
