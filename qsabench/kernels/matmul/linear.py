"""Linear layers as single calls, for use in a model: the product alone, or with what follows it.

`x` is [..., K]. A weight is [N, K], a `QuantizedWeight` or an `Int8Weight`, and a bias is [N]. The tuned
tables say whether a kernel or MLX's own operations are quicker for a shape. int8 always prefers a kernel.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.kernels import modulation
from qsabench.kernels.dispatch import Choice, Operator, Refusal
from qsabench.kernels.fused_call import FusedCall
from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul import cuda_linear, metal_linear, plain, routes
from qsabench.kernels.matmul.plain import Activation, Epilogue, QuantizedWeight, Weight, arrays_of, shape_of
from qsabench.kernels.norm.fast import quantize_int8
from qsabench.kernels.probe import noise

Layer = Callable[..., mx.array]

PLAIN = "plain MLX"


def linear(x: Activation, weight: Weight, *, bias: mx.array | None = None) -> mx.array:
    """x @ weight.T + bias"""
    return _run(Epilogue.NONE, x, weight, bias=bias)


def swiglu(
    x: Activation, weight: Weight, *, bias: mx.array | None = None, value_first: bool = False
) -> mx.array:
    """silu(gate) * value, from the halves of `linear`'s result. The gate is first, unless `value_first`."""
    return _run(Epilogue.SWIGLU, x, weight, bias=bias, value_first=value_first or None)


def gated_residual(
    x: Activation,
    weight: Weight,
    gate: mx.array,
    residual: mx.array,
    *,
    bias: mx.array | None = None,
    index: mx.array | None = None,
) -> mx.array:
    """residual + gate * linear(x, weight). With `index`, each token picks its row of a table of gates."""
    return _run(Epilogue.RESIDUAL, x, weight, gate, residual, bias=bias, index=index)


def choose(
    epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any
) -> Choice[Layer]:
    """What the function of this epilogue runs. It is chosen once for arrays of these shapes and dtypes."""
    return CALLS[epilogue].choose(_rounded_for(weight, x), weight, *operands, **_given(options))


def choose_afresh(
    epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any
) -> Choice[Layer]:
    """`choose` without its memory, for arguments that fit together and options that are not None."""
    reason = _unfoldable(epilogue, x, weight, *operands, **options)
    if not reason:
        arguments, keywords = _folded(x, weight, *operands, **options)
        choice = _operator_for(epilogue, weight).choose(*arguments, **keywords)
        reason = choice.reason
    if reason:
        is_bare = epilogue is Epilogue.NONE and not options
        unfused = None if is_bare else _after_kernel(epilogue, x, weight)
        return unfused or replace(_stock(epilogue, x, weight), reason=reason)
    shape = (*x.shape[:-1], shape_of(weight)[0] // epilogue.halves)

    def run(*given: Any, **options: Any) -> mx.array:
        arguments, keywords = _folded(*given, **options)
        return choice.function(*arguments, **keywords).reshape(shape)

    return Choice(run, choice.implementation)


def describe(x: Activation, weight: Weight) -> str:
    """What `linear` would run for a matrix, and why if that is no kernel. No kernel is bound."""
    found = _operator_for(Epilogue.NONE, weight).find(x, weight)
    if isinstance(found, Refusal):
        return f"{_stock(Epilogue.NONE, x, weight).implementation} ({found.reason})"
    return found.label


def _operator_for(epilogue: Epilogue, weight: Weight) -> Operator[..., Layer]:
    return (INT8_LAYERS if isinstance(weight, Int8Weight) else LAYERS)[epilogue]


def _run(epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any) -> mx.array:
    y: mx.array = CALLS[epilogue](_rounded_for(weight, x), weight, *operands, **_given(options))
    return y


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _rounded_for(weight: Weight, x: Activation) -> Activation:
    return quantize_int8(x, weight.group) if isinstance(weight, Int8Weight) and isinstance(x, mx.array) else x


def _after_kernel(epilogue: Epilogue, x: Activation, weight: Weight) -> Choice[Layer] | None:
    """The epilogue in MLX's operations after a kernel's bare product, if there is one to use."""
    is_stock = routes.route(epilogue, x, weight).variant in (routes.STOCK, routes.DEQUANTIZE)
    if is_stock and not isinstance(weight, Int8Weight):
        return None
    product = choose_afresh(Epilogue.NONE, x, weight)

    def run(x: Activation, weight: Weight, *operands: mx.array, **options: Any) -> mx.array:
        return epilogue.apply(product.function(x, weight), *operands, **options)

    return None if product.reason else Choice(run, f"{product.implementation}, then {PLAIN}")


def _stock(epilogue: Epilogue, x: Activation, weight: Weight, *_: Any, **__: Any) -> Choice[Layer]:
    if routes.route(epilogue, x, weight).variant == routes.DEQUANTIZE and isinstance(weight, QuantizedWeight):
        return Choice(partial(plain.decoded_first, epilogue), f"{PLAIN}, dequantising first")
    return Choice(partial(plain.finished, epilogue), PLAIN)


def _unfoldable(
    epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any
) -> str | None:
    """Why the epilogue's arrays cannot be given to a kernel, if they cannot."""
    if arrays_of(weight)[0].ndim != 2:
        return "the weight is not a matrix"
    outputs = shape_of(weight)[0]
    shape, bias = (*x.shape[:-1], outputs), options.get("bias")
    arrays = operands if bias is None else (*operands, bias)
    if not all(isinstance(each, mx.array) and each.dtype == x.dtype for each in arrays):
        return "the kernel takes a bias, gate and residual of X's dtype"
    if bias is not None and bias.shape != (outputs,):
        return "the kernel takes one bias for each column"
    if operands and (
        operands[1].shape != shape or not modulation.is_by_row(operands[0], options.get("index"), shape)
    ):
        return "the kernel takes a gate for each column, and a whole residual"
    return None


def _folded(
    x: Activation, weight: Weight, *operands: mx.array, **options: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a kernel: X and the residual as matrices, and the gate as a vector or a table."""
    rows = math.prod(x.shape[:-1])
    if operands:
        gate, index = modulation.as_table(operands[0], options.get("index"), operands[1].shape)
        operands, options = (
            (gate, operands[1].reshape(rows, gate.shape[-1])),
            _given(options | {"index": index}),
        )
    return (x.reshape(rows, x.shape[-1]), weight, *operands), options


def _example(epilogue: Epilogue, for_int8: bool, kernel: object) -> tuple[Any, ...]:
    m, n, k = 21, 48, 256
    shapes = [(m, k), (n, k), *([(n,), (m, n)] if epilogue is Epilogue.RESIDUAL else [])]
    x, weight, *operands = (noise(shape, mx.bfloat16, seed) for seed, shape in enumerate(shapes))
    if for_int8:
        return Int8Activation.of(x), Int8Weight.of(weight), *operands
    return x, QuantizedWeight.of(weight, 8) if kernel in _QUANTISED[epilogue] else weight, *operands


def _operator(epilogue: Epilogue, for_int8: bool) -> Operator[..., Layer]:
    name = f"{epilogue.value}.int8" if for_int8 else epilogue.value
    operator: Operator[..., Layer] = Operator(
        name, partial(_stock, epilogue), partial(_example, epilogue, for_int8)
    )
    quantised = [] if for_int8 else _QUANTISED[epilogue]
    operator.register(
        cuda_linear.kernel(epilogue, for_int8), *quantised, metal_linear.kernel(epilogue, for_int8)
    )
    return operator


_QUANTISED = {epilogue: cuda_linear.quantised_kernels(epilogue) for epilogue in Epilogue}
# Each is chosen for its function's arguments, as `_folded` gives them.
LAYERS = {epilogue: _operator(epilogue, for_int8=False) for epilogue in Epilogue}
INT8_LAYERS = {epilogue: _operator(epilogue, for_int8=True) for epilogue in Epilogue}
CALLS = {
    epilogue: FusedCall(
        LAYERS[epilogue], partial(choose_afresh, epilogue), partial(plain.decoded_first, epilogue)
    )
    for epilogue in Epilogue
}
