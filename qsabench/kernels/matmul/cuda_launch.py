"""Launching wgmma.cu."""

from collections.abc import Callable

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels import cuda_device, nvrtc
from qsabench.kernels.matmul.cuda_plan import ARCHITECTURE, TilePlan

# The copy engine moves rows that start on multiples of 16 bytes.
ROW_MULTIPLE = 8
MAP_BYTES_PER_BLOCK = 3 * 128


def bind(plan: TilePlan, walk: int, m: int, n: int, k: int) -> Callable[..., mx.array]:
    """A function of the kernel's input arrays, in the order of its parameters. W is [n, k]."""
    if plan.storage.int8:
        k //= 2
    rows, columns = ceil_div(m, plan.tile_m), ceil_div(n, plan.tile_n)
    n //= plan.epilogue.halves
    blocks = min(rows * columns, cuda_device.multiprocessors())
    k_padding, n_padding = -k % ROW_MULTIPLE, -n % ROW_MULTIPLE
    launch = nvrtc.launcher(
        plan.program(),
        ARCHITECTURE,
        output_shapes=[(m, n + n_padding), (blocks, MAP_BYTES_PER_BLOCK)],
        output_dtypes=[plan.storage.dtype, mx.uint8],
        scalars=[m, n, k + k_padding, n + n_padding, min(max(walk, 1), rows), plan.extras.gates],
        grid=(blocks * plan.threads, 1, 1),
        threadgroup=(plan.threads, 1, 1),
        shared_memory=plan.shared_bytes,
        ensure_row_contiguous=True,
    )

    def product(*operands: mx.array) -> mx.array:
        if k_padding:
            # Quantised and int8 rows are whole groups, so only dense operands are ever padded.
            operands = (*(mx.pad(x, [(0, 0), (0, k_padding)]) for x in operands[:2]), *operands[2:])
        y = launch(inputs=operands)[0]
        return mx.contiguous(y[:, :n]) if n_padding else y

    return product
