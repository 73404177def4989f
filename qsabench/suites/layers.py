"""Each form of a linear layer against MLX's own. Its tuning is the table that the calls for a model read."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.kernels.matmul import linear, plain, routes
from qsabench.kernels.matmul.plain import Epilogue, QuantizedWeight, Weight

DTYPES = ("bfloat16", "float16", "float32")
# The shipped table's grid: the kinds of call, outputs, depths and tokens. It holds shapes that fit the tiles
# and outlast their launch, since cuda_cost.py leaves those that do not to MLX.
_GRIDS = (
    (("q4", "q8"), (16384,), (8192,), (1, 8, 64, 512)),
    (("dense", "dense+swiglu", "dense+residual"), (5376, 21504), (2048, 7168), (1024, 4181)),
)
_CPU_GRIDS = ((("q4",), (256,), (256,), (1, 8, 64)),)
_NAME = re.compile(r"(dense|q[2-68])(\+swiglu|\+residual)?:([1-9][0-9]{0,6})x([1-9][0-9]{0,6})")


@dataclass(frozen=True)
class LayerShape:
    """A call's storage and sizes. The weight is [outputs, depth]."""

    kind: str
    epilogue: Epilogue
    outputs: int
    depth: int
    tokens: int

    @classmethod
    def named(cls, name: object, tokens: object) -> "LayerShape":
        if not (parts := _NAME.fullmatch(str(name))):
            raise qsabench.InputError(
                f"layer={name} should be the storage, any epilogue, and the weight's shape, as in "
                "q4:14336x4096, dense+swiglu:28672x4096 or q8+residual:4096x14336."
            )
        if type(tokens) is not int or tokens < 1:
            raise qsabench.InputError(f"tokens={tokens} should be a whole number from 1.")
        (epilogue,) = (each for each, suffix in routes.SUFFIXES.items() if suffix == (parts[2] or ""))
        shape = cls(parts[1], epilogue, int(parts[3]), int(parts[4]), tokens)
        if shape.outputs % epilogue.halves or (shape.kind != "dense" and shape.depth % 32):
            raise qsabench.InputError(
                f"layer={name}: SwiGLU needs an even height, and quantising a width in 32s."
            )
        return shape

    @property
    def flops(self) -> int:
        return 2 * self.tokens * self.outputs * self.depth

    def inputs(self, dtype: str) -> tuple[Any, ...]:
        """X, the weight, and the epilogue's operands."""
        shapes: list[tuple[int, ...]] = [(self.tokens, self.depth), (self.outputs, self.depth)]
        if self.epilogue is Epilogue.RESIDUAL:
            shapes += [(self.outputs,), (self.tokens, self.outputs)]
        x, dense, *operands = (mx.random.normal(shape, getattr(mx, dtype)) for shape in shapes)
        weight: Weight = dense * self.depth**-0.5
        if self.kind != "dense" and isinstance(weight, mx.array):
            weight = QuantizedWeight.of(weight, int(self.kind[1:]), 32 if self.depth % 64 else 64)
        return x, weight, *operands

    def in_float32(self, x: mx.array, weight: Weight, *operands: mx.array) -> mx.array:
        def wide(array: mx.array) -> mx.array:
            return array if array.dtype == mx.uint32 else array.astype(mx.float32)

        return plain.decoded_first(
            self.epilogue, wide(x), plain.each_array(wide, weight), *map(wide, operands)
        )


def compiled(function: Callable[..., mx.array], like: Weight) -> Callable[..., mx.array]:
    """`function(x, weight, *operands)` under `mx.compile`, which takes no dataclass as an argument."""

    @mx.compile
    def of_arrays(x: mx.array, arrays: tuple[mx.array, ...], *operands: mx.array) -> mx.array:
        remaining = iter(arrays)
        return function(x, plain.each_array(lambda _: next(remaining), like), *operands)

    return lambda x, weight, *operands: of_arrays(x, plain.arrays_of(weight), *operands)


def _grid(backend: str) -> list[dict[str, Any]]:
    return [
        {"layer": f"{kind}:{outputs}x{depth}", "tokens": tokens}
        for grid in (_CPU_GRIDS if backend == "cpu" else _GRIDS)
        for kind, outputs, depth, tokens in product(*grid)
    ]


def _shown(backend: str) -> list[dict[str, Any]]:
    name, counts = ("q4:256x256", (1, 64)) if backend == "cpu" else ("q4:14336x4096", (16, 256, 4096))
    return [{"layer": name, "tokens": tokens} for tokens in counts]


@qsabench.benchmark(cases=_shown, tune_cases=_grid)
def layers(backend: str, layer: str, tokens: int, dtype: str = "bfloat16") -> qsabench.Case:
    """One call of `linear`, `swiglu` or `gated_residual` on random values, under `mx.compile`."""
    shape = LayerShape.named(layer, tokens)
    if dtype not in DTYPES:
        raise qsabench.InputError(f"dtype={dtype} is not available. Choose from: {', '.join(DTYPES)}.")
    variants = [routes.STOCK] if shape.kind == "dense" else [routes.STOCK, routes.DEQUANTIZE]
    # Of forms that tie, a tuning prefers the first, and MLX's product is safer for a neighbouring shape.
    if backend == "cuda" and shape.kind != "dense":
        variants.append(routes.DECODE)
    if backend != "cpu":
        variants.append(routes.KERNEL)
    forms = {variant: qsabench.Deferred(partial(_routed, shape.epilogue, variant)) for variant in variants}
    return qsabench.Case(
        inputs=partial(shape.inputs, dtype),
        control=forms[routes.STOCK],
        candidates=forms,
        # The forms round the decoded weights at different points, and so may differ by more than any errs.
        reference=shape.in_float32,
        flops=shape.flops,
        shape=routes.shape_key(shape.kind, shape.epilogue, shape.outputs, shape.depth, shape.tokens),
    )


def _routed(
    epilogue: Epilogue, variant: str, x: mx.array, weight: Weight, *operands: mx.array
) -> qsabench.Candidate:
    with routes.forced(routes.Route(variant)):
        choice = linear.choose_afresh(epilogue, x, weight, *operands)
    if choice.reason and variant not in (routes.STOCK, routes.DEQUANTIZE):
        raise qsabench.Skip(choice.reason)
    return qsabench.Candidate(
        compiled(choice.function, weight),
        implementation=choice.implementation,
        same_as_control=variant == routes.STOCK,
    )
