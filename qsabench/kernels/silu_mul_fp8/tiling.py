"""What the back ends' kernels share: how a config divides [tokens, width] into tiles, and their limits."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.matmul.config import tile_at
from qsabench.kernels.silu_mul_fp8.config import SiluConfig
from qsabench.kernels.silu_mul_fp8.plain import Scale

Bound = Callable[[mx.array, Scale], mx.array]

DTYPES = (mx.bfloat16, mx.float16)
# Sixteen bytes, the widest load.
WIDEST_VECTOR = 8
# The kernels count in 32 bits, and so does MLX's grid.
MOST_ELEMENTS = 2**30
MOST_THREADS = 2**31 - 1


def unsupported(x: mx.array, config: SiluConfig) -> str | None:
    """The limits that the kernels of all back ends share."""
    if x.dtype not in DTYPES:
        return f"the kernel takes bfloat16 and float16, not {str(x.dtype).rpartition('.')[2]}"
    if not x.ndim or x.shape[-1] % 2:
        return "the last axis does not split into gate and up halves"
    if not x.size:
        return "the input is empty"
    if not fits(config, 1, x.shape[-1] // 2):
        return "one token needs more threads than a launch can have"
    return None


def extent(shape: Sequence[int]) -> tuple[int, int]:
    """The output's tokens, over all leading dimensions, and its width."""
    return math.prod(shape[:-1]), shape[-1] // 2


def tile_counts(config: SiluConfig, tokens: int, width: int) -> tuple[int, int]:
    """The tiles along the first axis of the loop order, and along the second."""
    if config.flattened:
        return ceil_div(tokens * width, config.area), 1
    down, across = ceil_div(tokens, config.block_sizes[0]), ceil_div(width, config.block_sizes[1])
    return (across, down) if config.swapped else (down, across)


def tile_count(config: SiluConfig, tokens: int, width: int) -> int:
    first, second = tile_counts(config, tokens, width)
    return first * second


def corner(config: SiluConfig, index: int, tokens: int, width: int) -> tuple[int, int]:
    """The first token and column of the `index`th tile visited, when the loops are not flattened."""
    firsts, seconds = tile_counts(config, tokens, width)
    # Without bands the first axis moves fastest, which is one band of all its tiles.
    first, second = tile_at(index, firsts, seconds, config.band if config.band > 1 else firsts)
    down, across = (second, first) if config.swapped else (first, second)
    return down * config.block_sizes[0], across * config.block_sizes[1]


def constants(config: SiluConfig) -> dict[str, int]:
    """What both GPU kernels are compiled for. Configs that mean the same give the same."""
    rows, columns = (1, config.area) if config.flattened else config.block_sizes
    adjacent = 1 if config.flattened and config.swapped else columns
    return {
        "TILE_TOKENS": rows,
        "TILE_COLUMNS": columns,
        "FLATTENED": config.flattened,
        "SWAPPED": config.swapped,
        "BAND": config.band,
        "THREADS": config.threads,
        "VECTOR": max(1, min(WIDEST_VECTOR, adjacent, config.area // config.threads)),
    }


def fits(config: SiluConfig, tokens: int, width: int) -> bool:
    """Whether one launch can cover this output."""
    threads = tile_count(config, tokens, width) * config.threads
    return tokens * width <= MOST_ELEMENTS and threads <= MOST_THREADS


def in_launches(bind: Callable[[tuple[int, ...]], Bound], config: SiluConfig, x: mx.array) -> Bound:
    """`bind(x.shape)`, or for an input that is too large, a function that launches on runs of its tokens."""
    tokens, width = extent(x.shape)
    if fits(config, tokens, width):
        return bind(tuple(x.shape))
    step = tokens
    while step > 1 and not fits(config, step, width):
        step = ceil_div(step, 2)
    parts = [(start, bind((min(step, tokens - start), 2 * width))) for start in range(0, tokens, step)]
    return partial(_joined, parts, step)


def _joined(parts: list[tuple[int, Bound]], step: int, x: mx.array, scale: Scale) -> mx.array:
    rows = x.reshape(-1, x.shape[-1])
    codes = mx.concatenate([part(rows[start : start + step], scale) for start, part in parts])
    return codes.reshape(*x.shape[:-1], -1)
