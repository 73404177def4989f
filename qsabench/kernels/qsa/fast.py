"""QSA's operations on the best kernels that this machine has for the arguments, or else in plain MLX."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

from qsabench.kernels.dispatch import Choice as Choice
from qsabench.kernels.dispatch import Operator, Refusal
from qsabench.kernels.qsa import cuda, examples, metal, plain
from qsabench.kernels.qsa.parts import Blocks as Blocks
from qsabench.kernels.qsa.parts import Kernels, OperationKernel
from qsabench.kernels.qsa.plain import Rotation
from qsabench.kernels.qsa.plans import PlannedKernel, PlannedOperations

OPERATIONS = ("norm_rotate", "pool", "scores", "top_blocks", "select", "attend")

Operation = Callable[..., Any]


def _operator(operation: str) -> Operator[..., Operation]:
    fallback: Choice[Operation] = Choice(getattr(plain, operation), "plain MLX")
    return Operator(f"qsa.{operation}", lambda *_: fallback, lambda _: examples.arguments(operation))


OPERATORS = {operation: _operator(operation) for operation in OPERATIONS}


def register(kernels: Mapping[str, OperationKernel]) -> None:
    """Add a back end's kernels, by the name of their operation. It need not have all of them."""
    for operation, kernel in kernels.items():
        OPERATORS[operation].register(kernel)


register(cuda.BY_OPERATION)
register(metal.BY_OPERATION)


def choose(operation: str, *args: Any) -> Choice[Operation]:
    """What the function of this name runs for these arguments."""
    if operation not in OPERATORS:
        raise ValueError(f"the operation should be one of {', '.join(OPERATIONS)}, not {operation!r}")
    return OPERATORS[operation].choose(*args)


def _best_plan(operation: str, *args: Any) -> Operation:
    found = OPERATORS[operation].find(*args)
    if isinstance(found, Refusal):
        return OPERATORS[operation].fallback(*args).function
    return found.plan(*args) if isinstance(found, PlannedKernel) else found.bind(*args)


_PLANNED = PlannedOperations(_best_plan, lambda operation: OPERATORS[operation].kernels)


def norm_rotate(x: mx.array, weight: mx.array, rotation: Rotation, pos: int) -> mx.array:
    return _PLANNED.norm_rotate(x, weight, rotation, pos)


def pool(raw: mx.array, weight: mx.array, rotation: Rotation, ratio: int, first_block: int) -> mx.array:
    return _PLANNED.pool(raw, weight, rotation, ratio, first_block)


def scores(queries: mx.array, pooled: mx.array, pos: int, ratio: int, tf32: bool = False) -> mx.array:
    return _PLANNED.scores(queries, pooled, pos, ratio, tf32)


def top_blocks(scores: mx.array, topk: int, pos: int, ratio: int) -> Blocks:
    return _PLANNED.top_blocks(scores, topk, pos, ratio)


def select(queries: mx.array, pooled: mx.array, topk: int, pos: int, ratio: int) -> Blocks:
    """`top_blocks` of `scores`. The kernels do that in bounded memory."""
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
    return _PLANNED.attend(q, keys, values, ids, valid, pos, ratio, scale)


# For `Indexer` and `Attention`.
KERNELS = Kernels(
    norm_rotate=norm_rotate, pool=pool, scores=scores, top_blocks=top_blocks, select=select, attend=attend
)
