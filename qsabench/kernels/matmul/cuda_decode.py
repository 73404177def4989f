"""The launches that go before the product of quantised weights: decoding them, or tabulating their scales."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from qsabench.kernels import nvrtc
from qsabench.kernels.matmul.cuda_plan import ARCHITECTURE, OperandFormat
from qsabench.kernels.matmul.plain import QuantizedWeight

THREADS = 256
PIECES = 4
WEIGHTS_PER_PIECE = 8
# The side of the squares that scales.cu transposes. It divides every tile's N.
SIDE = 64


def decode_program(storage: OperandFormat) -> nvrtc.Program:
    return _program("decode.cu", storage, PIECES=PIECES)


def scales_program(storage: OperandFormat) -> nvrtc.Program:
    return _program("scales.cu", storage, SIDE=SIDE)


def bind_decode(storage: OperandFormat, n: int, k: int) -> Callable[[QuantizedWeight], mx.array]:
    """`QuantizedWeight.decode` for [n, k] weights."""
    blocks = -(-n * k // (THREADS * PIECES * WEIGHTS_PER_PIECE))
    launch = _launcher(decode_program(storage), blocks, (n, k), storage.dtype, [n, k])
    return lambda weight: launch(inputs=[weight.packed, weight.scales, weight.biases])[0]


def bind_scales(storage: OperandFormat, n: int, k: int, tile_n: int) -> Callable[[QuantizedWeight], mx.array]:
    """The table of scales and biases for [n, k] weights, as wide as a whole number of tiles."""
    groups, width = k // storage.group_size, n + -n % tile_n
    blocks = -(-groups // SIDE) * (width // SIDE)
    launch = _launcher(scales_program(storage), blocks, (groups, width), mx.uint32, [n, groups, width])
    return lambda weight: launch(inputs=[weight.scales, weight.biases])[0]


def _program(name: str, storage: OperandFormat, **constants: int) -> nvrtc.Program:
    files = [Path(__file__).with_name("numbers.cuh"), Path(__file__).with_name(name)]
    return nvrtc.Program.of(files, storage.macros() | {"THREADS": THREADS} | constants)


def _launcher(
    program: nvrtc.Program, blocks: int, shape: tuple[int, int], dtype: mx.Dtype, scalars: list[int]
) -> Callable[..., list[mx.array]]:
    return nvrtc.launcher(
        program,
        ARCHITECTURE,
        output_shapes=[shape],
        output_dtypes=[dtype],
        scalars=scalars,
        grid=(blocks * THREADS, 1, 1),
        threadgroup=(THREADS, 1, 1),
        ensure_row_contiguous=True,
    )
