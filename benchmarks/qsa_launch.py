"""What the host pays for one row's selection or attention, beside what it pays for any one MLX operation.

    qsabench run benchmarks/qsa_launch.py --clock queued

The queued clock submits each call by itself. A model submits all of its layers at once, which `layers=32`
does too. Divide that trial's time by 32.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.kernels.qsa import Config, cuda, fast
from qsabench.suites.qsa_attention import HEADS, KEY_HEADS, SCALE, WIDTH, draw_blocks
from qsabench.suites.qsa_shapes import RATIO, Shape

INDEXER = Config()
SHAPE = Shape(1, 131072, INDEXER.topk)
LAYERS = (1, 32)


@qsabench.benchmark(layers=LAYERS)
def absolute(layers: int) -> qsabench.Case:
    return _case(mx.abs, layers, (1, HEADS, WIDTH))


@qsabench.benchmark(layers=LAYERS)
def select(layers: int) -> qsabench.Case:
    sizes = (1, INDEXER.heads, INDEXER.head_dim), (SHAPE.blocks, INDEXER.head_dim)
    return _case(lambda *x: fast.select(*x, SHAPE.topk, SHAPE.pos, RATIO), layers, *sizes)


@qsabench.benchmark(layers=LAYERS)
def attend(layers: int) -> qsabench.Case:
    blocks, cache = draw_blocks(SHAPE, False), (KEY_HEADS, SHAPE.context, WIDTH)
    sizes = (1, HEADS, WIDTH), cache, cache
    return _case(lambda *x: fast.attend(*x, *blocks, SHAPE.pos, RATIO, SCALE), layers, *sizes)


def _case(call: Callable[..., Any], layers: int, *sizes: tuple[int, ...]) -> qsabench.Case:
    if reason := cuda.unsupported_device():
        raise qsabench.Skip(f"This benchmark {reason}.")
    return qsabench.Case(
        inputs=lambda: [mx.random.normal(size).astype(mx.bfloat16) for size in sizes],
        control=call if layers == 1 else lambda *x: [call(*x) for _ in range(layers)],
    )
