"""Each fused call against its definition in plain MLX, on small arrays.

    qsabench check benchmarks/fused_calls.py

A linear layer takes the back end's kernel, whatever the tuned tables say.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import mlx.core as mx

import qsabench
from qsabench import kernels
from qsabench.kernels.matmul import linear, plain, routes
from qsabench.kernels.matmul.plain import Epilogue, Weight
from qsabench.kernels.norm.plain import modulated_norm

# Rounding both operands costs up to 1.5%, and SwiGLU multiplies two such products.
INT8 = qsabench.Tolerance(relative_rmse=0.03)
TABLE_ROWS = 3
# The quantised weights have a kernel for few rows, and another for many.
STORAGES = (("dense", 200), ("int8", 200), ("q4", 5), ("q8", 24), ("q4", 1200), ("q8", 1200))


def normal(*shapes: tuple[int, ...]) -> list[mx.array]:
    return [mx.random.normal(shape, mx.bfloat16) for shape in shapes]


def stored(weights: str, dense: mx.array) -> Weight:
    if weights == "int8":
        return kernels.Int8Weight.of(dense)
    return dense if weights == "dense" else kernels.QuantizedWeight.of(dense, int(weights[1:]))


@qsabench.benchmark(
    cases=[
        {"call": epilogue.value, "weights": weights, "tokens": tokens}
        for epilogue, (weights, tokens) in product(Epilogue, STORAGES)
    ]
)
def layer(call: str, weights: str, tokens: int, outputs: int = 1040, depth: int = 576) -> qsabench.Case:
    epilogue = Epilogue(call)

    def inputs() -> tuple[Any, ...]:
        x, dense, bias, gates, residual = normal(
            (tokens, depth), (outputs, depth), (outputs,), (TABLE_ROWS, outputs), (tokens, outputs)
        )
        given = x, dense * depth**-0.5, bias
        if epilogue is not Epilogue.RESIDUAL:
            return given
        return *given, gates, residual, mx.random.randint(0, TABLE_ROWS, (tokens,))

    def called(
        function: Callable[..., Any], x: mx.array, weight: Weight, bias: mx.array, *rest: mx.array
    ) -> Any:
        return function(x, weight, *rest[:2], bias=bias, **({"index": rest[2]} if rest else {}))

    def control(x: mx.array, dense: mx.array, *rest: mx.array, dtype: mx.Dtype = mx.bfloat16) -> Any:
        weight = dense if weights == "int8" else plain.decoded(stored(weights, dense))
        arrays = [each if each.dtype == mx.int32 else each.astype(dtype) for each in (x, weight, *rest)]
        return called(partial(plain.finished, epilogue), *arrays)

    def ours(x: mx.array, dense: mx.array, *rest: mx.array) -> qsabench.Candidate:
        function, weight = getattr(kernels, call), stored(weights, dense)
        # The choice is remembered for arrays of these shapes.
        with routes.forced(routes.Route(routes.KERNEL)):
            choice = called(partial(linear.choose, epilogue), x, weight, *rest)
        return qsabench.Candidate(
            lambda x, dense, *rest: called(function, x, dense if weights == "dense" else weight, *rest),
            implementation=choice.implementation,
            tolerance=INT8 if weights == "int8" else None,
        )

    return qsabench.Case(
        inputs=inputs,
        control=control,
        candidates={"ours": qsabench.Deferred(ours)},
        reference=partial(control, dtype=mx.float32),
    )


@qsabench.benchmark()
def norm(tokens: int = 70, width: int = 768) -> qsabench.Case:
    def inputs() -> tuple[mx.array, ...]:
        arrays = normal((tokens, width), (width,), (TABLE_ROWS, width), (TABLE_ROWS, width))
        return *arrays, mx.random.randint(0, TABLE_ROWS, (tokens,))

    def control(*given: mx.array, dtype: mx.Dtype = mx.bfloat16) -> mx.array:
        x, weight, scale, shift = (each.astype(dtype) for each in given[:-1])
        return modulated_norm(x, weight, scale, shift, 1e-5, given[-1])

    def ours(*given: mx.array, int8: bool = False) -> Any:
        return kernels.modulated_norm(*given[:-1], index=given[-1], int8=int8)

    def in_int8(function: Callable[..., Any]) -> qsabench.Candidate:
        return qsabench.Candidate(
            lambda *given: function(*given).decode().astype(mx.bfloat16), tolerance=INT8
        )

    candidates = {
        "ours": ours,
        "int8": in_int8(partial(ours, int8=True)),
        "quantize_int8": in_int8(lambda *given: kernels.quantize_int8(control(*given))),
    }
    return qsabench.Case(
        inputs=inputs, control=control, candidates=candidates, reference=partial(control, dtype=mx.float32)
    )
