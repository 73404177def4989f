"""8-bit attention as one call, for use in a model."""

import math
from dataclasses import replace
from functools import partial

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.capture.preparation import Angles, Preparation, Rope
from qsabench.kernels.attention import cuda, plain
from qsabench.kernels.dispatch import Choice, Kernel, Operator
from qsabench.kernels.fused_call import OnArrays, transformable
from qsabench.kernels.prepare.launch import check_tables
from qsabench.kernels.prepare.steps import Steps, arrays_of
from qsabench.kernels.probe import noise


def int8_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    preparation: Preparation | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> mx.array:
    """Attention in 8-bit integers, after the norms and RoPE of `preparation`.

    The operands and the result are [tokens, heads, width], with or without a batch axis in front. k and v
    may have fewer heads than q, and another length. With `causal`, the last query is level with the last key.
    `scale` is 1 / sqrt(width) by default.

    Where no kernel can run, MLX's own operations compute the same, slowly. `choose` says which it will be.
    """
    preparation = preparation or Preparation()
    attend = choose(q, k, v, preparation, scale=scale, causal=causal).function
    return attend([q, k, v, *arrays_of(preparation)])[0]


def choose(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    preparation: Preparation | None = None,
    *,
    scale: float | None = None,
    causal: bool = False,
) -> Choice[OnArrays]:
    """What `int8_attention` runs. It is chosen once for these settings, shapes and dtypes."""
    preparation = preparation or Preparation()
    return _chosen(Steps.of(preparation), scale, causal, q, k, v, *arrays_of(preparation))


def _definition(
    q: mx.array, k: mx.array, v: mx.array, preparation: Preparation, scale: float, causal: bool
) -> Choice[cuda.Attend]:
    return Choice(partial(plain.attention, scale=scale, causal=causal), "plain MLX")


def _example(_: object) -> tuple[mx.array, mx.array, mx.array, Preparation, float, bool]:
    tokens, width = 211, 128
    q, k, v = (noise((1, tokens, heads, width), mx.bfloat16, seed) for seed, heads in enumerate((2, 1, 1)))
    norms = {name: 1 + noise((width,), mx.bfloat16, ord(name)) / 8 for name in "qk"}
    rope = replace(Rope.from_angles(Angles(10_000.0), tokens, width // 2), angles=None)
    return q, k, v, Preparation(norms, rope=rope), width**-0.5, True


# It is chosen for [batch, tokens, heads, width] operands, their preparation, the scale, and causality. The
# function takes the first four.
INT8_ATTENTION: Operator[[mx.array, mx.array, mx.array, Preparation, float, bool], cuda.Attend] = Operator(
    "int8_attention", _definition, _example
)
INT8_ATTENTION.register(
    Kernel(backend="cuda", label="CUDA kernel", unsupported=cuda.unsupported, bind=cuda.bind)
)


@INT8_ATTENTION.once_per_shape
def _chosen(steps: Steps, scale: float | None, causal: bool, *arrays: mx.array) -> Choice[OnArrays]:
    q, k, v = _batched(arrays[0], arrays[1], arrays[2], causal)
    preparation = steps.preparation(arrays[3:])
    check_tables({"q": q[0], "k": k[0]}, preparation.rope)
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    if not math.isfinite(scale):
        raise InputError(f"scale should be a finite number, not {scale}.")
    shape = (*arrays[0].shape[:-1], v.shape[3])

    def on_arrays(attend: cuda.Attend) -> OnArrays:
        def run(given: list[mx.array]) -> list[mx.array]:
            q, k, v = (x if x.ndim == 4 else x[None] for x in given[:3])
            return [attend(q, k, v, steps.preparation(given[3:])).reshape(shape)]

        return run

    choice = INT8_ATTENTION.choose(q, k, v, preparation, scale, causal)
    definition = _definition(q, k, v, preparation, scale, causal).function
    run = transformable(on_arrays(choice.function), on_arrays(definition))
    return Choice(run, choice.implementation, choice.reason)


def _batched(q: mx.array, k: mx.array, v: mx.array, causal: bool) -> tuple[mx.array, mx.array, mx.array]:
    """The operands with a batch axis. Raises `InputError` if they do not fit together."""
    shapes = f"{q.shape}, {k.shape} and {v.shape}"
    if {q.ndim, k.ndim, v.ndim} not in ({3}, {4}) or not q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
        raise InputError(f"q, k and v should be [tokens, heads, width], or batches of that, not {shapes}.")
    if not all(x.size and mx.issubdtype(x.dtype, mx.floating) for x in (q, k, v)):
        kinds = f"{q.dtype}, {k.dtype} and {v.dtype}"
        raise InputError(f"q, k and v should be floating-point and not empty, but are {shapes} of {kinds}.")
    if k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1] or q.shape[-2] % k.shape[-2]:
        raise InputError(
            f"q, k and v are {shapes}, read as [tokens, heads, width]. k needs q's width, v's tokens and "
            "heads, and a number of heads that divides q's."
        )
    if causal and q.shape[-3] > k.shape[-3]:
        raise InputError(f"Causal attention needs at least as many keys as queries, but has {shapes}.")
    return (q, k, v) if q.ndim == 4 else (q[None], k[None], v[None])
