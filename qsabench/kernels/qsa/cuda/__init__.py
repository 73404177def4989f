"""QSA's kernels on NVIDIA GPUs, with the signatures and the meaning of plain.py's functions.

Each raises ValueError for arguments that `unsupported` refuses. Those in `PORTABLE` need compute
capability 8.0 or later, and the others need Hopper.
"""

from collections.abc import Callable
from functools import cache, partial

import mlx.core as mx

from qsabench.kernels import cuda_device
from qsabench.kernels.qsa import probes
from qsabench.kernels.qsa.cuda import attention, limits, rotate, selection
from qsabench.kernels.qsa.cuda.launch import MOST_KEPT
from qsabench.kernels.qsa.parts import OperationKernel
from qsabench.kernels.qsa.plain import Rotation
from qsabench.machine.backend import active_backend

# More than top.cu picks from in one round.
_PROBED_BLOCKS = 8 * MOST_KEPT + 43
# The operations that also run on cards where they were never tested, each with its probe.
PORTABLE: dict[str, Callable[..., str | None]] = {
    "norm_rotate": partial(probes.norm_rotate, rotate.norm_rotate),
    "pool": partial(probes.pool, rotate.pool),
    # One program serves all arguments.
    "top_blocks": lambda *_: probes.top_blocks(selection.top_blocks, MOST_KEPT, 4, _PROBED_BLOCKS),
}


def unsupported(operation: str, *args: object) -> str | None:
    """Why the function of this name cannot run here on these arguments, if it cannot."""
    if operation not in limits.CHECKS:
        raise ValueError(f"the operation should be one of {', '.join(limits.CHECKS)}, not {operation!r}")
    return limits.CHECKS[operation](*args) or unsupported_device(operation)


def unsupported_device(operation: str | None = None) -> str | None:
    """Why MLX's default device cannot run this operation, or by default all of them, if it cannot."""
    return _unsupported_device(operation in PORTABLE, active_backend(), repr(mx.default_device()))


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: int) -> mx.array:
    _require("norm_rotate", x, weight, rotation, pos)
    return rotate.norm_rotate(x, weight, rotation, pos)


def pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: int) -> mx.array:
    _require("pool", raw, weight, rotation, ratio, first_block)
    return rotate.pool(raw, weight, rotation, ratio, first_block)


def scores(queries: mx.array, pooled: mx.array, pos: int, ratio: int, tf32: bool = False) -> mx.array:
    """`tf32` changes nothing for 16-bit operands."""
    _require("scores", queries, pooled, pos, ratio)
    return selection.scores(queries, pooled, pos, ratio)


def top_blocks(scores: mx.array, topk: int, pos: int, ratio: int) -> tuple[mx.array, mx.array]:
    _require("top_blocks", scores, topk, pos, ratio)
    return selection.top_blocks(scores, topk, pos, ratio)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> tuple[mx.array, mx.array]:
    """`top_blocks` of `scores`, in bounded memory."""
    _require("select", queries, pooled, topk, pos, ratio)
    return selection.select(queries, pooled, topk, pos, ratio)


def attend(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    ids: mx.array,
    valid: mx.array,
    pos: int,
    ratio: int,
    scale: float,
) -> mx.array:
    """A row's ids are a set in any order. Those that it cannot see are ignored."""
    _require("attend", q, keys, values, ids, valid, pos, ratio, scale)
    return attention.attend(q, keys, values, ids, valid, pos, scale)


def _require(operation: str, *args: object) -> None:
    if reason := unsupported(operation, *args):
        raise ValueError(f"the CUDA {operation} cannot run: {reason}")


@cache
def _unsupported_device(portable: bool, *_identity: str) -> str | None:
    """Asking about the device takes longer than a decoding step's kernels, so it is asked once."""
    return cuda_device.ampere_unavailable() if portable else cuda_device.hopper_unavailable()


def _kernel(function: Callable[..., object]) -> OperationKernel:
    return OperationKernel(
        backend="cuda",
        label="CUDA kernel",
        unsupported=partial(unsupported, function.__name__),
        probe=PORTABLE.get(function.__name__),
        bind=lambda *_: function,
    )


BY_OPERATION = {
    each.__name__: _kernel(each) for each in (norm_rotate, pool, scores, top_blocks, select, attend)
}
