"""Linear layers as single calls, for use in a model: the product alone, or with what follows it.

`x` is [..., K]. A weight is [N, K], or a `QuantizedWeight`. Where no kernel can run, or the product is too
small for one to gain, MLX's own operations stand in.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.kernels.dispatch import Choice, Operator
from qsabench.kernels.matmul import cuda_linear, metal_linear, plain
from qsabench.kernels.matmul.plain import Epilogue, QuantizedWeight, Weight, arrays_of
from qsabench.kernels.probe import noise

Layer = Callable[..., mx.array]

# The tiles are large, so a product needs this many rows to fill them.
FEWEST_ROWS = 128


def linear(x: mx.array, weight: Weight) -> mx.array:
    """x @ weight.T"""
    return choose(Epilogue.NONE, x, weight).function(x, weight)


def swiglu(x: mx.array, weight: Weight) -> mx.array:
    """silu(gate) * value, where the first half of `linear(x, weight)` is the gate, and the rest the value."""
    return choose(Epilogue.SWIGLU, x, weight).function(x, weight)


def gated_residual(x: mx.array, weight: Weight, gate: mx.array, residual: mx.array) -> mx.array:
    """residual + gate * linear(x, weight). One launch needs one gate for each column."""
    return choose(Epilogue.RESIDUAL, x, weight, gate, residual).function(x, weight, gate, residual)


def choose(epilogue: Epilogue, x: mx.array, weight: Weight, *operands: mx.array) -> Choice[Layer]:
    """What the function of this epilogue runs. It is chosen once for arrays of these shapes and dtypes."""
    storage = (weight.bits, weight.group_size) if isinstance(weight, QuantizedWeight) else None
    return _CHOOSERS[epilogue](storage, x, *arrays_of(weight), *operands)


def _choose(
    epilogue: Epilogue, storage: tuple[int, int] | None, x: mx.array, *arrays: mx.array
) -> Choice[Layer]:
    weight: Weight = QuantizedWeight(arrays[0], arrays[1], arrays[2], *storage) if storage else arrays[0]
    operands, stock = arrays[3 if storage else 1 :], partial(plain.finished, epilogue)
    # This computes nothing, but raises MLX's own error for operands that do not fit together.
    shape = stock(x, weight, *operands).shape
    if math.prod(x.shape[:-1]) < FEWEST_ROWS:
        return Choice(stock, "plain MLX", "the product is too small for the kernel to gain")
    if shape[:-1] != x.shape[:-1] or not _are_foldable(shape, *operands):
        return Choice(stock, "plain MLX", "the kernel takes one gate for each column, and a whole residual")

    matrix, *folded = _folded(x, *operands)
    choice = LAYERS[epilogue].choose(matrix, weight, *folded)
    if choice.reason or [y.shape for y in (matrix, *folded)] == [y.shape for y in (x, *operands)]:
        return choice

    def run(x: mx.array, weight: Weight, *operands: mx.array) -> mx.array:
        matrix, *folded = _folded(x, *operands)
        return choice.function(matrix, weight, *folded).reshape(shape)

    return Choice(run, choice.implementation)


def _are_foldable(shape: tuple[int, ...], *operands: mx.array) -> bool:
    if not operands:
        return True
    gate, residual = operands
    return gate.shape[-1:] == (gate.size,) == shape[-1:] and residual.shape == shape


def _folded(x: mx.array, *operands: mx.array) -> list[mx.array]:
    """X and the residual as matrices, and the gate as a vector."""
    if not operands:
        return [mx.flatten(x, 0, -2)]
    gate, residual = operands
    return [mx.flatten(x, 0, -2), mx.flatten(gate), mx.flatten(residual, 0, -2)]


def _example(epilogue: Epilogue, _kernel: object) -> tuple[Any, ...]:
    m, n, k = 21, 48, 256
    shapes = [(m, k), (n, k), *([(n,), (m, n)] if epilogue is Epilogue.RESIDUAL else [])]
    return tuple(noise(shape, mx.bfloat16, seed) for seed, shape in enumerate(shapes))


def _operator(epilogue: Epilogue) -> Operator[..., Layer]:
    operator: Operator[..., Layer] = Operator(
        epilogue.value,
        fallback=lambda *_: Choice(partial(plain.finished, epilogue), "plain MLX"),
        example=partial(_example, epilogue),
    )
    operator.register(cuda_linear.kernel(epilogue), metal_linear.kernel(epilogue))
    return operator


# Each is chosen for its function's arguments, with X and the residual as matrices and the gate as a vector.
LAYERS = {epilogue: _operator(epilogue) for epilogue in Epilogue}
_CHOOSERS = {epilogue: LAYERS[epilogue].once_per_shape(partial(_choose, epilogue)) for epilogue in Epilogue}
