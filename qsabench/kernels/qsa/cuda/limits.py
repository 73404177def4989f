"""What the CUDA kernels accept. Each check takes its operation's arguments and says what is wrong."""

from typing import Any

import mlx.core as mx

from qsabench.kernels.matmul.cuda_plan import PTX_TYPES
from qsabench.kernels.qsa.cuda.attention import MOST_TOKENS, RATIO, WIDTH
from qsabench.kernels.qsa.cuda.launch import MOST_KEPT
from qsabench.kernels.qsa.plain import Position, Rotation

INDEXER_HEADS = (4, 128)
ROTATED_WIDTHS = range(32, 257, 32)
POOLED_RATIOS = (1, 2, 4, 8)
MOST_GROUP = 16
MOST_KEY_HEADS = 8
# These keep a launch's threads and every position within 32 bits, and one row's scores in the workspace.
MOST_ROWS = 2**20
MOST_VECTORS = 2**25
MOST_BLOCKS = 2**24
MOST_POSITION = 2**26


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: Position) -> str | None:
    return _operands(x=(x, 3), weight=(weight, 1)) or _rotation(x, weight, rotation) or _position(pos, 1)


def pool(
    raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: Position
) -> str | None:
    if problem := _operands(raw=(raw, 2), weight=(weight, 1)):
        return problem
    if ratio not in POOLED_RATIOS or raw.shape[0] % ratio:
        return f"the kernel pools whole blocks of 1, 2, 4 or 8 rows, not {raw.shape[0]} rows by {ratio}"
    return _rotation(raw, weight, rotation) or _position(first_block, ratio)


def scores(queries: mx.array, pooled: mx.array, pos: Position, ratio: int, tf32: bool = False) -> str | None:
    if problem := _operands(queries=(queries, 3), pooled=(pooled, 2)):
        return problem
    if queries.shape[1:] != INDEXER_HEADS or pooled.shape[1] != INDEXER_HEADS[1]:
        return f"the kernel scores 4 heads of 128, not queries {queries.shape} against keys {pooled.shape}"
    return _extent(queries.shape[0], pooled.shape[0]) or _position(pos, ratio)


def top_blocks(scores: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    if scores.ndim != 2 or scores.size == 0 or scores.dtype != mx.float32:
        return f"scores must be a float32 matrix and not empty, but are {scores.dtype} {scores.shape}"
    return _extent(*scores.shape) or _kept(min(topk, scores.shape[1])) or _position(pos, ratio)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: Position, ratio: int) -> str | None:
    return scores(queries, pooled, pos, ratio) or _kept(min(topk, pooled.shape[0]))


def attend(*args: Any) -> str | None:
    q, keys, values, ids, valid, pos, ratio, _scale = args
    if problem := _operands(q=(q, 3), keys=(keys, 3), values=(values, 3)) or _position(pos, ratio):
        return problem
    (rows, heads, width), (key_heads, tokens, key_width) = q.shape, keys.shape
    if (width, key_width, ratio) != (WIDTH, WIDTH, RATIO) or values.shape != keys.shape:
        return f"the kernel takes heads of {WIDTH}, blocks of {RATIO} tokens, and values shaped like the keys"
    if heads % key_heads or heads // key_heads > MOST_GROUP or key_heads > MOST_KEY_HEADS:
        return (
            f"the kernel takes up to {MOST_KEY_HEADS} key heads with up to {MOST_GROUP} query heads each, "
            f"not {key_heads} for {heads}"
        )
    if pos + rows > min(tokens, MOST_TOKENS):
        return f"the rows end at token {pos + rows}, past the {tokens} keys or the limit of {MOST_TOKENS}"
    if (
        ids.shape[:-1] != (rows,)
        or valid.shape != ids.shape
        or (ids.dtype, valid.dtype) != (mx.int32, mx.bool_)
    ):
        return f"ids and valid must be int32 and bool, both [{rows}, k]"
    return _kept(ids.shape[1])


def _operands(**named: tuple[mx.array, int]) -> str | None:
    """What is wrong with these arrays, each given with the number of axes that it should have."""
    for name, (array, axes) in named.items():
        if array.ndim != axes or array.size == 0:
            return f"{name} must have {axes} axes and not be empty, but has shape {array.shape}"
    dtypes = [array.dtype for array, _ in named.values()]
    if dtypes[0] not in PTX_TYPES or any(dtype != dtypes[0] for dtype in dtypes):
        return f"{', '.join(named)} must all be bfloat16 or all float16, not {', '.join(map(str, dtypes))}"
    return None


def _rotation(x: mx.array, weight: mx.array, rotation: Rotation) -> str | None:
    width, frequencies = x.shape[-1], rotation.frequencies
    if width not in ROTATED_WIDTHS or weight.shape != (width,):
        return f"heads and their weight must share a width that is a multiple of 32, up to 256, not {width}"
    if frequencies.ndim != 1 or frequencies.dtype != mx.float32 or not 0 < rotation.width <= width:
        return f"the frequencies must be a float32 vector of 1 to {width // 2} entries"
    if x.size // width > MOST_VECTORS:
        return f"the kernel takes up to {MOST_VECTORS} heads or raw keys in a call"
    return None


def _extent(rows: int, blocks: int) -> str | None:
    if rows > MOST_ROWS or blocks > MOST_BLOCKS:
        return f"the kernel takes up to {MOST_ROWS} rows and {MOST_BLOCKS} blocks, not {rows} and {blocks}"
    return None


def _kept(count: int) -> str | None:
    return None if 0 < count <= MOST_KEPT else f"the kernel keeps 1 to {MOST_KEPT} blocks a row, not {count}"


def _position(pos: Position, ratio: int) -> str | None:
    if not isinstance(pos, int) or not 0 <= pos <= MOST_POSITION:
        return f"the position must be a Python int from 0 to {MOST_POSITION}"
    return None if ratio > 0 else f"the ratio must be positive, not {ratio}"
