"""The modulated norm and the rounding to int8 as single calls, for use in a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, overload

import mlx.core as mx

from qsabench.kernels.dispatch import Choice, Operator
from qsabench.kernels.fused_call import FusedCall
from qsabench.kernels.int8 import Int8Activation, group_for
from qsabench.kernels.norm import cuda, metal, plain
from qsabench.kernels.probe import noise

Pass = Callable[..., Any]


@overload
def modulated_norm(
    x: mx.array,
    weight: mx.array,
    scale: mx.array,
    shift: mx.array,
    eps: float = ...,
    *,
    index: mx.array | None = ...,
    int8: Literal[False] = ...,
) -> mx.array: ...


@overload
def modulated_norm(
    x: mx.array,
    weight: mx.array,
    scale: mx.array,
    shift: mx.array,
    eps: float = ...,
    *,
    index: mx.array | None = ...,
    int8: bool,
) -> mx.array | Int8Activation: ...


def modulated_norm(
    x: mx.array,
    weight: mx.array,
    scale: mx.array,
    shift: mx.array,
    eps: float = 1e-5,
    *,
    index: mx.array | None = None,
    int8: bool = False,
) -> Any:
    """rms_norm(x, weight) * (1 + scale) + shift, in one pass, or in plain MLX where no kernel can run.

    With `index`, the scale and shift are tables, and each token picks its row. With `int8`, the same pass
    rotates and rounds the result, for layers with an `Int8Weight`.
    """
    return NORM_CALLS[int8](x, weight, scale, shift, eps, **_given(index))


def choose(
    x: mx.array,
    weight: mx.array,
    scale: mx.array,
    shift: mx.array,
    eps: float = 1e-5,
    *,
    index: mx.array | None = None,
    int8: bool = False,
) -> Choice[Pass]:
    """What `modulated_norm` runs for these arguments. Its function takes the arrays."""
    choice = NORM_CALLS[int8].choose(x, weight, scale, shift, eps, **_given(index))
    return replace(choice, function=lambda *arrays, **options: choice.function(*arrays, eps, **options))


def quantize_int8(x: mx.array, group: int | None = None) -> Int8Activation:
    """x rotated and rounded in one pass, so that several layers with an `Int8Weight` can share that work."""
    rounded: Int8Activation = QUANTIZE_CALL(x, group_for(x.shape[-1], group))
    return rounded


def _given(index: mx.array | None) -> dict[str, mx.array]:
    return {} if index is None else {"index": index}


def _norm_operator(name: str, definition: Pass, width: int) -> Operator[..., Pass]:
    def fallback(
        x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float, **_: Any
    ) -> Choice[Pass]:
        return Choice(partial(definition, eps=eps), "plain MLX")

    def example(_kernel: object) -> tuple[Any, ...]:
        shapes = [(5, width), (width,), (width,), (width,)]
        return *(noise(shape, mx.bfloat16, seed) for seed, shape in enumerate(shapes)), 1e-5

    return Operator(name, fallback, example)


def _plain_rounding(_x: mx.array, group: int) -> Choice[Pass]:
    return Choice(partial(Int8Activation.of, group=group), "plain MLX")


def _call(operator: Operator[..., Pass], definition: Pass) -> FusedCall:
    """The last argument of these operators is a setting, which their bound functions do not take again."""

    def choose(*args: Any, **options: Any) -> Choice[Pass]:
        choice = operator.choose(*args, **options)
        return replace(choice, function=lambda *args, **options: choice.function(*args[:-1], **options))

    return FusedCall(operator, choose, definition)


MODULATED_NORM = _norm_operator("modulated_norm", plain.modulated_norm, width=1096)
MODULATED_NORM_INT8 = _norm_operator("modulated_norm.int8", plain.modulated_norm_int8, width=1280)
QUANTIZE: Operator[..., Pass] = Operator(
    "quantize_int8",
    fallback=_plain_rounding,
    example=lambda _kernel: (noise((5, 1280), mx.bfloat16, seed=0), 256),
)
MODULATED_NORM.register(cuda.KERNELS.norm, metal.KERNELS.norm)
MODULATED_NORM_INT8.register(cuda.KERNELS.norm_int8, metal.KERNELS.norm_int8)
QUANTIZE.register(cuda.KERNELS.quantize, metal.KERNELS.quantize)

# By whether the result is int8.
NORM_CALLS = {
    False: _call(MODULATED_NORM, plain.modulated_norm),
    True: _call(MODULATED_NORM_INT8, plain.modulated_norm_int8),
}
QUANTIZE_CALL = _call(QUANTIZE, Int8Activation.of)
