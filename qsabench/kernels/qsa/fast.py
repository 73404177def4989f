"""QSA's operations on the best kernels that this machine has for the arguments, or else in plain MLX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, cast

import mlx.core as mx

from qsabench.kernels.qsa import cuda, metal, plain
from qsabench.kernels.qsa.parts import Kernels
from qsabench.kernels.qsa.plain import Rotation
from qsabench.machine.backend import active_backend

OPERATIONS = ("norm_rotate", "pool", "scores", "top_blocks", "select", "attend")

Blocks = tuple[mx.array, mx.array]


@dataclass(frozen=True)
class Choice:
    """What runs. `reason` says why that is no kernel."""

    function: Callable[..., Any]
    implementation: Literal["CUDA kernel", "Metal kernel", "plain MLX"]
    reason: str | None = None


def choose(operation: str, *args: Any) -> Choice:
    """What the function of this name runs for these arguments."""
    if operation not in OPERATIONS:
        raise ValueError(f"the operation should be one of {', '.join(OPERATIONS)}, not {operation!r}")
    backend = active_backend()
    reason: str | None = "there are no kernels for the CPU"
    if backend == "cuda" and not (reason := cuda.unsupported(operation, *args)):
        return Choice(getattr(cuda, operation), "CUDA kernel")
    if backend == "metal" and not (
        reason := metal.unsupported(operation, *args) or metal.probe(operation, *args)
    ):
        return Choice(getattr(metal, operation), "Metal kernel")
    return Choice(_plain_select if operation == "select" else getattr(plain, operation), "plain MLX", reason)


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: int) -> mx.array:
    return cast(mx.array, _run("norm_rotate", x, weight, rotation, pos))


def pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: int) -> mx.array:
    return cast(mx.array, _run("pool", raw, weight, rotation, ratio, first_block))


def scores(queries: mx.array, pooled: mx.array, pos: int, ratio: int, tf32: bool = False) -> mx.array:
    return cast(mx.array, _run("scores", queries, pooled, pos, ratio, tf32))


def top_blocks(scores: mx.array, topk: int, pos: int, ratio: int) -> Blocks:
    return cast(Blocks, _run("top_blocks", scores, topk, pos, ratio))


def select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> Blocks:
    """`top_blocks` of `scores`. The kernels do that in bounded memory."""
    return cast(Blocks, _run("select", queries, pooled, topk, pos, ratio))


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
    return cast(mx.array, _run("attend", q, keys, values, ids, valid, pos, ratio, scale))


# For `Indexer` and `Attention`.
KERNELS = Kernels(
    norm_rotate=norm_rotate, pool=pool, scores=scores, top_blocks=top_blocks, select=select, attend=attend
)


def _run(operation: str, *args: Any) -> object:
    return choose(operation, *args).function(*args)


def _plain_select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> Blocks:
    return plain.top_blocks(plain.scores(queries, pooled, pos, ratio), topk, pos, ratio)
