"""Launching decode.cu, which turns quantised weights into dense ones."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels import nvrtc
from qsabench.kernels.matmul.cuda_plan import ARCHITECTURE, OperandFormat
from qsabench.kernels.matmul.plain import QuantizedWeight

THREADS = 256
PIECES = 4
WEIGHTS_PER_PIECE = 8


def bind_decode(storage: OperandFormat, n: int, k: int) -> Callable[[QuantizedWeight], mx.array]:
    """`QuantizedWeight.decode` for [n, k] weights."""
    blocks = ceil_div(n * k, THREADS * PIECES * WEIGHTS_PER_PIECE)
    files = [Path(__file__).with_name(name) for name in ("numbers.cuh", "decode.cu")]
    launch = nvrtc.launcher(
        nvrtc.Program.of(files, storage.macros() | {"THREADS": THREADS, "PIECES": PIECES}),
        ARCHITECTURE,
        output_shapes=[(n, k)],
        output_dtypes=[storage.dtype],
        scalars=[n, k],
        grid=(blocks * THREADS, 1, 1),
        threadgroup=(THREADS, 1, 1),
        ensure_row_contiguous=True,
    )
    return lambda weight: launch(inputs=[weight.packed, weight.scales, weight.biases])[0]
