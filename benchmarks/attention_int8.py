"""8-bit attention at the lengths of video clips: its speed, and its error on four kinds of values.

    MLX_ENABLE_TF32=0 qsabench run benchmarks/attention_int8.py --capture sample-large

`speed` needs a Hopper GPU. Its control is our 16-bit preparation and then MLX's attention, which is cuDNN's.
`block` is mlx-vlm's H3 block with everything in 8 bits, against the stock block under `mx.compile`.
`error` runs anywhere. Its control is attention in float32 on a few heads, and only the error matters.
"""

from dataclasses import replace
from functools import cache, partial

import h3_block
import mlx.core as mx

import qsabench
from qsabench.capture.preparation import OPERANDS, attend, head_major
from qsabench.kernels.attention.fast import choose, int8_attention
from qsabench.kernels.prepare.qkv import prepare_qkv
from qsabench.suites import attention as suite

TOKENS = (4181, 16384, 37760)
VALUES = ("real", "normal", "offset", "peaked")
KEY_HEADS = 3
# In standard deviations: the keys' shared offset, and the spread of peaked scores.
OFFSET, PEAKED = 20, 4
# The rounding of a score grows with the scores' spread, in any 8-bit attention.
PEAKED_TOLERANCE = qsabench.Tolerance(relative_rmse=0.04)


@qsabench.benchmark(tokens=TOKENS)
def speed(capture: qsabench.Capture, backend: str, tokens: int) -> qsabench.Case:
    capture = capture.changed(tokens=tokens)
    preparation = cache(capture.preparation)

    def control(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return attend(*prepare_qkv(q, k, v, preparation()), capture.scale, capture.recipe.causal)

    return replace(
        suite.attention(capture, backend),
        control=qsabench.Candidate(control, implementation="the fused preparation, then MLX's attention"),
        candidates={"int8": qsabench.Deferred(partial(suite.in_int8, capture))},
    )


@qsabench.benchmark(tokens=TOKENS[-1:])
def block(backend: str, tokens: int) -> qsabench.Case:
    """The error is against the stock block, since the scores of one in float32 would not fit in memory."""

    def ours(*_: object) -> qsabench.Candidate:
        patched = h3_block.fused(h3_block.new_block(backend), int8=True, int8_attention=True)
        return qsabench.Candidate(mx.compile(patched), tolerance=h3_block.INT8_TOLERANCE)

    return replace(
        h3_block.block(backend, tokens), candidates={"int8": qsabench.Deferred(ours)}, reference=None
    )


@qsabench.benchmark(tokens=TOKENS, values=VALUES)
def error(capture: qsabench.Capture, tokens: int, values: str) -> qsabench.Case:
    """The operands are prepared beforehand, since a norm would undo the offset and the peaks."""
    if values not in VALUES:
        raise qsabench.InputError(f"values should be one of {', '.join(VALUES)}.")
    capture = capture.changed(tokens=tokens)
    scale, causal = capture.scale, capture.recipe.causal

    def inputs() -> list[mx.array]:
        q, k, v = (capture[name] for name in OPERANDS)
        q, k, v = q[:, : KEY_HEADS * q.shape[1] // k.shape[1]], k[:, :KEY_HEADS], v[:, :KEY_HEADS]
        if values == "real":
            return [x[0].swapaxes(0, 1) for x in prepare_qkv(q, k, v, capture.preparation())]
        q, k, v = (mx.random.normal(x.shape) for x in (q, k, v))
        if values == "offset":
            k += OFFSET * mx.random.normal(k.shape[1:])
        if values == "peaked":
            q *= PEAKED
        return [x.astype(capture["q"].dtype) for x in (q, k, v)]

    def in_float32(*operands: mx.array) -> mx.array:
        q, k, v = (head_major(x.astype(mx.float32)) for x in operands)
        return attend(q, k, v, scale, causal)[0].swapaxes(0, 1)

    def ours(*operands: mx.array) -> qsabench.Candidate:
        choice = choose(*operands, scale=scale, causal=causal)
        return qsabench.Candidate(
            partial(int8_attention, scale=scale, causal=causal),
            implementation=choice.implementation,
        )

    return qsabench.Case(
        inputs=inputs,
        control=qsabench.Candidate(in_float32, implementation="MLX's attention in float32"),
        candidates={"int8": qsabench.Deferred(ours)},
        view=lambda y: y.astype(mx.float32),
        tolerance=PEAKED_TOLERANCE if values == "peaked" else suite.INT8_TOLERANCE,
    )
