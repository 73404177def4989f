"""The probes that QSA's back ends share. Each takes a kernel's function, and keeps its verdict.

The expected values come from the CPU, because a GPU may round float32 operands to TF32.
"""

from functools import cache
from typing import Any

import mlx.core as mx

from qsabench.kernels.dispatch import forget_choices
from qsabench.kernels.probe import KernelFunction, check, noise
from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.plain import Rotation

# This leaves the last group of threads of every kernel partly empty.
ROWS = 5


def norm_rotate(
    run: KernelFunction, x: mx.array, weight: mx.array, rotation: Rotation, *_: object
) -> str | None:
    """Why `run` fails on a small input like these arguments, if it does."""
    return _try_norm_rotate(run, x.dtype, weight.dtype, x.shape[1], x.shape[2], rotation.width)


def pool(
    run: KernelFunction, raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, *_: object
) -> str | None:
    """Why `run` fails on a small input like these arguments, if it does."""
    return _try_pool(run, raw.dtype, weight.dtype, ratio, raw.shape[1], rotation.width)


@cache
def top_blocks(run: KernelFunction, topk: int, ratio: int, blocks: int) -> str | None:
    """Why `run` fails on a row with ties at the last place kept, and blocks that it cannot see."""
    with mx.stream(mx.cpu):
        args = (mx.round(noise((1, blocks), mx.float32, 0)), topk, blocks * 7 // 8 * ratio, ratio)
        expected = plain.top_blocks(*args)
    return check(lambda: run(*args), expected)


def attend(run: KernelFunction, tile: int, q: mx.array, keys: mx.array, *rest: Any) -> str | None:
    """Why `run` fails on a small input. It reads `tile` tokens at a time, in as many parts as `splits`."""
    *_, ratio, _scale = rest
    return _try_attend(run, tile, q.dtype, q.shape[1] // keys.shape[0], q.shape[2], ratio)


def clear_cache() -> None:
    """Drop the verdicts, and the plans that rest on them, so that the next probes run their kernels again."""
    forget_choices()
    for verdicts in (_try_norm_rotate, _try_pool, top_blocks, _try_attend):
        verdicts.cache_clear()


@cache
def _try_norm_rotate(
    run: KernelFunction, dtype: mx.Dtype, weight_dtype: mx.Dtype, heads: int, width: int, rotated: int
) -> str | None:
    with mx.stream(mx.cpu):
        args = (
            noise((ROWS, heads, width), dtype, 0),
            noise((width,), weight_dtype, 1),
            _rotation(rotated),
            3,
        )
        expected = plain.norm_rotate(*args)
    return check(lambda: [run(*args)], [expected])


@cache
def _try_pool(
    run: KernelFunction, dtype: mx.Dtype, weight_dtype: mx.Dtype, ratio: int, width: int, rotated: int
) -> str | None:
    with mx.stream(mx.cpu):
        # Sums of sixteenths are exact in any order, so both sides round the same mean.
        raw = (mx.round(16 * noise((ROWS * ratio, width), mx.float32, 0)) / 16).astype(dtype)
        args = (raw, noise((width,), weight_dtype, 1), _rotation(rotated), ratio, 3)
        expected = plain.pool(*args)
    return check(lambda: [run(*args)], [expected])


@cache
def _try_attend(
    run: KernelFunction, tile: int, dtype: mx.Dtype, group: int, width: int, ratio: int
) -> str | None:
    # The row reads more than one tile, from the odd-numbered blocks of a strided cache. One of its slots is
    # invalid, and its tail is as long as a tail can be.
    kept = max(tile // ratio + 1, 8)
    tokens = (2 * kept + 1) * ratio
    with mx.stream(mx.cpu):
        q = noise((1, 2 * group, width), dtype, 0)
        keys, values = (noise((2, tokens + seed, width), dtype, seed)[:, :tokens] for seed in (1, 2))
        slots = mx.arange(kept)[None]
        args = (q, keys, values, 2 * slots + 1, slots < kept - 1, tokens - 2, ratio, width**-0.5)
        expected = plain.attend(*args)
    return check(lambda: [run(*args, splits=count) for count in (1, 2)], [expected] * 2)


def _rotation(width: int) -> Rotation:
    return Rotation(Rotation.from_base(100.0, width).frequencies, 1.125)
