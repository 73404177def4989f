"""The calls for a model against the best stock form, on 60 seeded shapes that were not tuned.

    qsabench run benchmarks/layers.py --clock queued --out results/h100-layers.json

Both sides run under `mx.compile`. The stock forms are MLX's product, dequantising first, and for SwiGLU a
product for each half.
"""

import math
import random
from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from typing import Any

import mlx.core as mx

import qsabench
from qsabench import kernels
from qsabench.kernels.matmul import linear, plain
from qsabench.kernels.matmul.plain import Epilogue
from qsabench.suites.block import decoded_matmul
from qsabench.suites.block_steps import unfused
from qsabench.suites.layers import LayerShape, compiled

SHAPES, MOST_TOKENS = 60, 40_000
# About 4 ms on an H100.
MOST_PRODUCTS = 1.5e12


def shapes() -> list[dict[str, Any]]:
    """The tokens rise evenly on a log scale, and each of the nine kinds of call has its turn."""
    rng, found = random.Random(2), list[dict[str, Any]]()
    kinds = cycle(product(("", "+swiglu", "+residual"), ("dense", "q4", "q8")))
    while len(found) < SHAPES:
        tokens = round(MOST_TOKENS ** (len(found) / (SHAPES - 1)))
        outputs, depth = (
            256 * round(math.exp(rng.uniform(math.log(4), math.log(most)))) for most in (112, 64)
        )
        if tokens * outputs * depth <= MOST_PRODUCTS:
            suffix, kind = next(kinds)
            found.append({"layer": f"{kind}{suffix}:{outputs}x{depth}", "tokens": tokens})
    return found


@qsabench.benchmark(cases=shapes())
def layers(backend: str, layer: str, tokens: int) -> qsabench.Case:
    if backend == "cpu":
        raise qsabench.Skip("These shapes take hours without a GPU.")
    shape = LayerShape.named(layer, tokens)
    epilogue = shape.epilogue
    forms: dict[str, Callable[..., mx.array]] = {"stock": partial(plain.finished, epilogue)}
    if shape.kind != "dense":
        forms["dequantising first"] = partial(plain.decoded_first, epilogue)
    if epilogue is Epilogue.SWIGLU:
        forms["stock, by halves"] = unfused(plain.matmul, apart=True).swiglu
    if epilogue is Epilogue.SWIGLU and shape.kind != "dense":
        forms["dequantising first, by halves"] = unfused(decoded_matmul, apart=True).swiglu

    def ours(*inputs: Any) -> qsabench.Candidate:
        call = compiled(getattr(kernels, epilogue.value), inputs[1])
        return qsabench.Candidate(call, implementation=linear.choose(epilogue, *inputs).implementation)

    def stock(form: Callable[..., mx.array]) -> qsabench.Deferred:
        return qsabench.Deferred(lambda _x, weight, *_: compiled(form, weight))

    return qsabench.Case(
        inputs=partial(shape.inputs, "bfloat16"),
        control=qsabench.Fastest({name: stock(form) for name, form in forms.items()}),
        candidates={"call": qsabench.Deferred(ours)},
        reference=shape.in_float32,
        flops=shape.flops,
    )
