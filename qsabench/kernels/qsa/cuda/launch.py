"""Building and launching the QSA kernels on the matmul's Hopper primitives."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import mlx.core as mx

from qsabench.kernels import cuda_device, nvrtc
from qsabench.kernels.matmul.cuda_plan import ARCHITECTURE, OperandFormat, wgmma_macros

# The keys in a tile of common.cuh.
TILE = 64
# top.cu gives each kept block a thread.
MOST_KEPT = 512

_HERE = Path(__file__).parent
_MATMUL = _HERE.parents[1] / "matmul"
_HEADERS = (_MATMUL / "numbers.cuh", _MATMUL / "hopper.cuh", _HERE / "common.cuh")

Output = tuple[tuple[int, ...], mx.Dtype]
Launcher = Callable[..., list[mx.array]]


@cache
def program(*files: str, dtype: mx.Dtype = mx.bfloat16, **macros: str | int) -> nvrtc.Program:
    """The kernel in the last of these files, for 16-bit operands of this dtype."""
    storage = OperandFormat(dtype)
    paths = [*_HEADERS, *(_HERE / name for name in files)]
    return nvrtc.Program.of(paths, storage.macros() | wgmma_macros(storage, TILE) | macros)


def launcher(
    kernel: nvrtc.Program,
    outputs: Sequence[Output],
    blocks: tuple[int, int, int],
    threads: int,
    shared_bytes: int = 0,
    scalars: Sequence[int] = (),
) -> Launcher:
    """A function of `inputs`, and of other `scalars`. The kernel gets inputs, outputs and scalars."""
    return nvrtc.launcher(
        kernel,
        architecture(),
        output_shapes=[shape for shape, _ in outputs],
        output_dtypes=[dtype for _, dtype in outputs],
        scalars=list(scalars),
        grid=(blocks[0] * threads, blocks[1], blocks[2]),
        threadgroup=(threads, 1, 1),
        shared_memory=shared_bytes,
        ensure_row_contiguous=True,
    )


@cache
def architecture() -> str:
    """What to compile for. The headers' Hopper instructions reach only the kernels that call them."""
    found = cuda_device.capability()
    return ARCHITECTURE if found == cuda_device.HOPPER else "sm_{}{}".format(*found)


@cache
def multiprocessors() -> int:
    """The GPU's count, asked once. It only sizes the grids, so results hold if the device changes."""
    return cuda_device.multiprocessors()
