"""QSA's fast kernels on Apple GPUs, with the signatures of plain.py.

Each raises ValueError for arguments that `unsupported` refuses. Ask `probe` before trusting one on a Mac.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.kernels.qsa.metal import attention, rotate, selection
from qsabench.kernels.qsa.metal.limits import unsupported
from qsabench.kernels.qsa.metal.probes import probe
from qsabench.kernels.qsa.parts import Blocks
from qsabench.kernels.qsa.plain import Position, Rotation
from qsabench.kernels.qsa.plans import Plan, PlannedKernel, PlannedOperations

__all__ = [
    "BY_OPERATION",
    "attend",
    "norm_rotate",
    "pool",
    "probe",
    "scores",
    "select",
    "top_blocks",
    "unsupported",
]

_PLANS: dict[str, Callable[..., Plan[Any]]] = {
    "norm_rotate": rotate.plan_norm_rotate,
    "pool": rotate.plan_pool,
    "scores": selection.plan_scores,
    "top_blocks": selection.plan_top_blocks,
    "select": selection.plan_select,
    "attend": attention.plan_attend,
}


def _checked_plan(operation: str, *args: object) -> Plan[Any]:
    if reason := unsupported(operation, *args):
        raise ValueError(reason)
    return _PLANS[operation](*args)


_PLANNED = PlannedOperations(_checked_plan)


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: Position) -> mx.array:
    """Norm [S, H, D] head by head, then rotate row s at `pos + s`."""
    return _PLANNED.norm_rotate(x, weight, rotation, pos)


def pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: Position) -> mx.array:
    """[n, D] block keys from [n * ratio, D] raw keys."""
    return _PLANNED.pool(raw, weight, rotation, ratio, first_block)


def scores(queries: mx.array, pooled: mx.array, pos: Position, ratio: int, tf32: bool = False) -> mx.array:
    """float32 [S, N] from queries [S, H, D] and block keys [N, D]."""
    return _PLANNED.scores(queries, pooled, pos, ratio, tf32)


def top_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> Blocks:
    """int32 ids and bool valid, both [S, min(topk, N)], exactly as the plain version gives them."""
    return _PLANNED.top_blocks(scores, topk, pos, ratio)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> Blocks:
    """`top_blocks` of `scores`, a chunk of rows at a time.

    A call of several chunks evaluates them as it goes, and so cannot be traced by `mx.compile`.
    """
    return _PLANNED.select(queries, pooled, topk, pos, ratio)


def attend(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    ids: mx.array,
    valid: mx.array,
    pos: Position,
    ratio: int,
    scale: float,
) -> mx.array:
    """[S, Hq, Dh] attention over each row's blocks and its tail. No input is copied, whatever its strides."""
    return _PLANNED.attend(q, keys, values, ids, valid, pos, ratio, scale)


def _kernel(function: Callable[..., object]) -> PlannedKernel:
    return PlannedKernel(
        backend="metal",
        label="Metal kernel",
        unsupported=partial(unsupported, function.__name__),
        probe=partial(probe, function.__name__),
        bind=lambda *_: function,
        plan=_PLANS[function.__name__],
    )


BY_OPERATION = {
    each.__name__: _kernel(each) for each in (norm_rotate, pool, scores, top_blocks, select, attend)
}
