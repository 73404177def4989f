"""From ready queries and block keys to a selection, in any lane's layout."""

from dataclasses import dataclass

import mlx.core as mx

from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.parts import PLAIN, Config, Kernels
from qsabench.kernels.qsa.plain import Position
from qsabench.kernels.qsa.routing import Lane, Routing


@dataclass(frozen=True, eq=False)
class Selection:
    """What each of S rows may read of T tokens, with k blocks of r tokens kept. `arrays` by lane:

    - `none`: nothing, since attention is plainly causal.
    - `dense`: a bool mask [1, 1, S, T].
    - `flash`: block ids [k], ascending. The tail starts at token `tail`.
    - `decode_tokens`: the visible tokens [k * r + T % r], ascending.
    - `gather_rows`: tokens and valid [S, k * r + r]: the blocks, lowest score first, and then the tail.
    - `flash_prefill`: block ids and valid [S, k], ascending, with the fillers last.

    Ids are int32, and an invalid slot holds 0.
    """

    lane: Lane
    arrays: tuple[mx.array, ...] = ()
    tail: int | None = None

    @classmethod
    def of(cls, lane: Lane, arrays: tuple[mx.array, ...], pos: int, ratio: int) -> "Selection":
        return cls(lane, arrays, (pos + 1) // ratio * ratio if lane == "flash" else None)


def select(
    queries: mx.array, pooled: mx.array, pos: int, config: Config, routing: Routing, kernels: Kernels = PLAIN
) -> Selection:
    """The selection of queries [S, H, D] at `pos` among all complete blocks' keys, [N, D]."""
    rows, ratio = queries.shape[0], config.ratio
    if pooled.shape[0] != (pos + rows) // ratio:
        raise ValueError(f"{pos + rows} tokens make {(pos + rows) // ratio} blocks, not {pooled.shape[0]}")
    lane, step = routing.lane(rows, pos), routing.tile if routing.tile > 0 else rows
    truncating = config.tf32 and mx.float32 in (queries.dtype, pooled.dtype)
    tiles = []
    for start in range(0, rows, step):
        tile, at = queries[start : start + step], pos + start
        if kernels.select and lane != "gather_rows" and not truncating:
            ids, valid = kernels.select(tile, pooled, config.topk, at, ratio)
        else:
            scores = kernels.scores(tile, pooled, at, ratio, config.tf32)
            ids, valid = in_order(lane, scores, *kernels.top_blocks(scores, config.topk, at, ratio))
        tiles.append(lay_out(lane, ids, valid, pooled.shape[0], at, ratio))
    return Selection.of(lane, trim_layout(lane, joined(tiles), pos + rows, config), pos, ratio)


def in_order(lane: Lane, scores: mx.array, ids: mx.array, valid: mx.array) -> tuple[mx.array, mx.array]:
    """The blocks from `top_blocks` in the lane's order, which for `gather_rows` is by score."""
    if lane != "gather_rows" or not ids.size:
        return ids, valid
    # The ids ascend, so a stable sort of their scores gives the order of the whole row's sort.
    order = mx.argsort(mx.where(valid, mx.take_along_axis(scores, ids, axis=1), -mx.inf), axis=1)
    return mx.take_along_axis(ids, order, axis=1), mx.take_along_axis(valid, order, axis=1)


def lay_out(
    lane: Lane, ids: mx.array, valid: mx.array, blocks: int, pos: Position, ratio: int
) -> tuple[mx.array, ...]:
    """A lane's arrays for a choice among `blocks`. No shape depends on `pos`; `trim_layout` finishes them."""
    if lane == "dense":
        return (_mask(ids, valid, blocks, pos, ratio),)
    if lane in ("gather_rows", "decode_tokens"):
        return plain.visible_tokens(ids, valid, pos, ratio)
    return ids, valid


def joined(tiles: list[tuple[mx.array, ...]]) -> tuple[mx.array, ...]:
    return tuple(mx.concatenate(list(parts)) for parts in zip(*tiles, strict=True))


def trim_layout(
    lane: Lane, arrays: tuple[mx.array, ...], tokens: int, config: Config
) -> tuple[mx.array, ...]:
    """The part of `lay_out`'s arrays that `tokens` tokens fill, in the lane's final shape."""
    ratio, kept = config.ratio, min(config.topk, tokens // config.ratio)
    if lane == "dense":
        return (arrays[0][None, None, :, :tokens],)
    if lane == "flash":
        return (arrays[0][0, :kept],)
    if lane == "decode_tokens":
        return (arrays[0][0, : kept * ratio + tokens % ratio],)
    if lane == "gather_rows":
        return tuple(x[:, -(kept + 1) * ratio :] for x in arrays)
    return tuple(x[:, :kept] for x in arrays)


def _mask(ids: mx.array, valid: mx.array, blocks: int, pos: Position, ratio: int) -> mx.array:
    """bool [S, (blocks + 1) * ratio]. The tail is one more block, which causality then cuts short."""
    rows = ids.shape[0]
    tail = plain.complete_blocks(rows, pos, ratio)
    chosen = mx.concatenate([mx.where(valid, ids, tail), tail], axis=1)
    marks = mx.put_along_axis(mx.zeros((rows, blocks + 1), mx.bool_), chosen, mx.array(True), axis=1)
    return mx.repeat(marks, ratio, axis=1) & plain.causal_mask(rows, (blocks + 1) * ratio, pos)
