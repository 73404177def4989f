"""QSA's kernels on NVIDIA GPUs, with the signatures and the meaning of plain.py's functions.

Each raises ValueError for arguments that `unsupported` refuses. Those in `PORTABLE` need compute
capability 8.0 or later, and the others need Hopper.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from qsabench.kernels import cuda_device
from qsabench.kernels.qsa.cuda import attention, limits, rotate, selection
from qsabench.kernels.qsa.cuda.probes import PORTABLE as PORTABLE
from qsabench.kernels.qsa.parts import Blocks
from qsabench.kernels.qsa.plain import Rotation
from qsabench.kernels.qsa.plans import Plan, PlannedKernel, PlannedOperations
from qsabench.machine.backend import active_backend

_PLANS: dict[str, Callable[..., Plan[Any]]] = {
    "norm_rotate": rotate.plan_norm_rotate,
    "pool": rotate.plan_pool,
    "scores": selection.plan_scores,
    "top_blocks": selection.plan_top_blocks,
    "select": selection.plan_select,
    "attend": attention.plan_attend,
}


def unsupported(operation: str, *args: object) -> str | None:
    """Why the function of this name cannot run here on these arguments, if it cannot."""
    if operation not in limits.CHECKS:
        raise ValueError(f"the operation should be one of {', '.join(limits.CHECKS)}, not {operation!r}")
    return limits.CHECKS[operation](*args) or unsupported_device(operation)


def unsupported_device(operation: str | None = None) -> str | None:
    """Why MLX's default device cannot run this operation, or by default all of them, if it cannot."""
    return _unsupported_device(operation in PORTABLE, active_backend(), repr(mx.default_device()))


def _checked_plan(operation: str, *args: object) -> Plan[Any]:
    if reason := unsupported(operation, *args):
        raise ValueError(f"the CUDA {operation} cannot run: {reason}")
    return _PLANS[operation](*args)


_PLANNED = PlannedOperations(_checked_plan)


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: int) -> mx.array:
    return _PLANNED.norm_rotate(x, weight, rotation, pos)


def pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: int) -> mx.array:
    return _PLANNED.pool(raw, weight, rotation, ratio, first_block)


def scores(queries: mx.array, pooled: mx.array, pos: int, ratio: int, tf32: bool = False) -> mx.array:
    """`tf32` changes nothing for 16-bit operands."""
    return _PLANNED.scores(queries, pooled, pos, ratio, tf32)


def top_blocks(scores: mx.array, topk: int, pos: int, ratio: int) -> Blocks:
    return _PLANNED.top_blocks(scores, topk, pos, ratio)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> Blocks:
    """`top_blocks` of `scores`, in bounded memory."""
    return _PLANNED.select(queries, pooled, topk, pos, ratio)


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
    return _PLANNED.attend(q, keys, values, ids, valid, pos, ratio, scale)


@cache
def _unsupported_device(portable: bool, *_identity: str) -> str | None:
    """Asking about the device takes longer than a decoding step's kernels, so it is asked once."""
    return cuda_device.ampere_unavailable() if portable else cuda_device.hopper_unavailable()


def _kernel(function: Callable[..., object]) -> PlannedKernel:
    return PlannedKernel(
        backend="cuda",
        label="CUDA kernel",
        unsupported=partial(unsupported, function.__name__),
        probe=PORTABLE.get(function.__name__),
        bind=lambda *_: function,
        plan=_PLANS[function.__name__],
    )


BY_OPERATION = {
    each.__name__: _kernel(each) for each in (norm_rotate, pool, scores, top_blocks, select, attend)
}
