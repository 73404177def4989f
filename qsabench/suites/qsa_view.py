"""Comparing selections of any layout, such that only blocks within rounding of the cut may differ."""

from typing import Any

import mlx.core as mx

from qsabench.kernels.qsa import Selection, plain
from qsabench.suites.qsa_shapes import RATIO, Shape

# How far another order of summation may move a score, as a share of its row's best. It is float32's limit.
ROUNDING = 1e-5
_FILLER = -1


def near_the_cut(queries: mx.array, pooled: mx.array, shape: Shape) -> mx.array:
    """bool [S, N]: the blocks whose score is within rounding of the last one that their row keeps."""
    scores = plain.scores(queries, pooled, shape.pos, RATIO)
    best = mx.sort(scores, axis=1)[:, -shape.kept :]
    # Where a row keeps all that it sees, the cut is -inf and no block is near it.
    near = mx.abs(scores - best[:, :1]) <= ROUNDING * mx.abs(best[:, -1:])
    mx.eval(near)
    return near


def settled_blocks(output: Any, undecided: mx.array, shape: Shape) -> dict[str, mx.array]:
    """Each row's ids, ascending, with N in place of the `undecided` ones, and how many it names twice."""
    ids, valid = _blocks(output, shape)
    ids = mx.sort(mx.where(valid, ids.astype(mx.int32), _FILLER), axis=1)
    real = ids != _FILLER
    near = real & mx.take_along_axis(undecided, mx.clip(ids, 0, shape.blocks - 1), axis=1)
    return {
        "blocks": mx.sort(mx.where(near, shape.blocks, ids), axis=1),
        "repeated": mx.sum(real[:, 1:] & (ids[:, 1:] == ids[:, :-1]), axis=1),
    }


def _blocks(output: Any, shape: Shape) -> tuple[mx.array, mx.array]:
    """Ids and valid, [S, k], from a lane's `Selection` or from such a pair of MLX's or torch's."""
    if not isinstance(output, Selection):
        ids, valid = (x if isinstance(x, mx.array) else mx.array(x.cpu().numpy()) for x in output)
        return ids, valid
    first, starts = output.arrays[0], slice(0, shape.kept * RATIO, RATIO)
    if output.lane == "dense":
        complete = mx.arange(shape.blocks) < plain.complete_blocks(shape.rows, shape.pos, RATIO)
        marked = first[0, 0, :, : shape.blocks * RATIO : RATIO] & complete
        ids = mx.sort(mx.where(marked, mx.arange(shape.blocks), _FILLER), axis=1)[:, -shape.kept :]
        # A row with too many blocks must not pass by being cut down to size.
        return ids, (ids != _FILLER) & (marked.sum(axis=1, keepdims=True) <= shape.kept)
    if output.lane == "gather_rows":
        return first[:, starts] // RATIO, output.arrays[1][:, starts]
    if output.lane == "flash_prefill":
        return first, output.arrays[1]
    ids = first[None] if output.lane == "flash" else first[None, starts] // RATIO
    return ids, mx.ones(ids.shape, mx.bool_)
