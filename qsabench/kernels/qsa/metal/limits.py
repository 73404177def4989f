"""What the Metal kernels accept. Each check takes its operation's arguments and says what is wrong."""

from typing import Any

import mlx.core as mx

from qsabench.kernels.qsa.metal import attention, selection
from qsabench.kernels.qsa.plain import Position, Rotation

DTYPES = (mx.bfloat16, mx.float16, mx.float32)

# A lane loads this many channels at once. MLX also passes any smaller input in constant memory.
_RUN = 8
# A simdgroup keeps the whole vector in registers.
_MAX_NORM_WIDTH = 1024


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: Position) -> str | None:
    if x.ndim != 3 or not x.shape[1]:
        return "the input is not [rows, heads, width]"
    return _vectors(x, weight, rotation)


def pool(
    raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: Position
) -> str | None:
    if raw.ndim != 2 or ratio < 1 or raw.shape[0] % ratio:
        return "the raw keys are not [blocks * ratio, width]"
    return _vectors(raw, weight, rotation)


def scores(queries: mx.array, pooled: mx.array, pos: Position, ratio: int, tf32: bool = False) -> str | None:
    if queries.ndim != 3 or not queries.shape[1] or pooled.shape[1:] != queries.shape[2:]:
        return "the queries and keys are not [rows, heads, width] and [blocks, width]"
    return _factors(queries, pooled) or _positive(ratio)


def top_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    if scores.ndim != 2 or scores.dtype != mx.float32:
        return "the scores are not float32 [rows, blocks]"
    return _topk(topk) or _positive(ratio)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    return scores(queries, pooled, pos, ratio) or _topk(topk)


def attend(*args: Any) -> str | None:
    q, keys, values, ids, valid, _pos, ratio, _scale = args
    if q.ndim != 3 or keys.ndim != 3 or values.shape != keys.shape or keys.shape[2] != q.shape[2]:
        return "q, keys and values are not [rows, heads, width] and twice [KV heads, tokens, width]"
    if not keys.size or not q.shape[1] or q.shape[1] % keys.shape[0]:
        return "there are no keys, or the query heads do not divide among the KV heads"
    if ids.ndim != 2 or ids.shape[0] != q.shape[0] or valid.shape != ids.shape:
        return "ids and valid are not both [rows, kept blocks]"
    if ids.dtype != mx.int32 or valid.dtype != mx.bool_:
        return "ids and valid are not int32 and bool"
    if q.shape[2] > attention.MAX_WIDTH:
        return f"the Metal attention takes heads of width up to {attention.MAX_WIDTH}"
    return _factors(q, keys, values) or _positive(ratio)


def _vectors(x: mx.array, weight: mx.array, rotation: Rotation) -> str | None:
    width, frequencies = x.shape[-1], rotation.frequencies
    if weight.shape != (width,):
        return "the norm's weight does not have one entry for each channel"
    if frequencies.ndim != 1 or frequencies.dtype != mx.float32 or not 0 < rotation.width <= width:
        return "the frequencies are not a float32 vector of one to half a head's entries"
    if width > _MAX_NORM_WIDTH:
        return f"the Metal norm takes heads of width up to {_MAX_NORM_WIDTH}"
    return _dtype(x) or _dtype(weight)


def _factors(first: mx.array, *others: mx.array) -> str | None:
    if any(other.dtype != first.dtype for other in others):
        return "the operands differ in dtype"
    if not first.shape[-1] or first.shape[-1] % _RUN:
        return f"the Metal products need a head width that is a multiple of {_RUN}"
    return _dtype(first)


def _dtype(x: mx.array) -> str | None:
    return None if x.dtype in DTYPES else f"the Metal kernels do not take {x.dtype}"


def _topk(topk: int) -> str | None:
    most = selection.MAX_TOPK
    return None if 0 < topk <= most else f"the Metal top-k keeps 1 to {most} blocks"


def _positive(ratio: int) -> str | None:
    return None if ratio > 0 else "the ratio must be positive"
