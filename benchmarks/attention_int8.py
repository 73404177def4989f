"""8-bit attention at the lengths of video clips: its speed, and its error.

    qsabench run benchmarks/attention_int8.py --capture sample-large --clock queued --filter '*speed*'

`speed` needs a Hopper GPU. Its control is our 16-bit preparation and then MLX's attention, which is cuDNN's.
`block_speed` is mlx-vlm's H3 block with everything in 8 bits, against the stock block under `mx.compile`.

The others run anywhere, and only their errors matter. Their control is attention in float32, which needs
MLX_ENABLE_TF32=0 on a GPU. Those on real values need `--set recorded=FILE`, from record_attention.py.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import h3_block
import mlx.core as mx
import record_attention

import qsabench
from qsabench.capture.preparation import OPERANDS, attend, head_major
from qsabench.kernels.attention.fast import choose, int8_attention
from qsabench.kernels.prepare.qkv import prepare_qkv
from qsabench.suites import attention as suite

TOKENS = (4181, 16384, 37760)
VALUES = ("normal", "offset", "peaked")
HEADS = 3
# In standard deviations: the keys' shared offset, and the spread of peaked scores.
OFFSET, PEAKED = 20, 4
# The rounding of a score grows with the scores' spread, in any 8-bit attention.
PEAKED_TOLERANCE = qsabench.Tolerance(relative_rmse=0.03)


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
def block_speed(backend: str, tokens: int) -> qsabench.Case:
    """The error is against the stock block, since the scores of one in float32 would not fit in memory."""

    def ours(*_: object) -> qsabench.Candidate:
        patched = h3_block.fused(h3_block.new_block(backend), int8=True, int8_attention=True)
        return qsabench.Candidate(mx.compile(patched), tolerance=h3_block.INT8_TOLERANCE)

    return replace(
        h3_block.block(backend, tokens), candidates={"int8": qsabench.Deferred(ours)}, reference=None
    )


@qsabench.benchmark(tokens=TOKENS, values=VALUES)
def error(tokens: int, values: str, width: int = 128, causal: bool = False) -> qsabench.Case:
    """There is no preparation, since a norm would undo the offset and the peaks."""
    if values not in VALUES:
        raise qsabench.InputError(f"values should be one of {', '.join(VALUES)}.")

    def inputs() -> list[mx.array]:
        q, k, v = (mx.random.normal((tokens, HEADS, width)) for _ in OPERANDS)
        if values == "offset":
            k += OFFSET * mx.random.normal(k.shape[1:])
        if values == "peaked":
            q *= PEAKED
        return [x.astype(mx.bfloat16) for x in (q, k, v)]

    return _against_float32(inputs, causal, PEAKED_TOLERANCE if values == "peaked" else suite.INT8_TOLERANCE)


@qsabench.benchmark(block=record_attention.SHORT_BLOCKS)
def real_error(block: int, recorded: str = "") -> qsabench.Case:
    return _on_recorded(recorded, record_attention.SHORT_TOKENS, block)


@qsabench.benchmark(block=record_attention.LONG_BLOCKS)
def long_real_error(block: int, recorded: str = "") -> qsabench.Case:
    return _on_recorded(recorded, record_attention.LONG_TOKENS, block)


def _on_recorded(path: str, tokens: int, block: int) -> qsabench.Case:
    if not path:
        raise qsabench.Skip("This needs --set recorded=FILE, from record_attention.py.")

    def inputs() -> list[mx.array]:
        saved = mx.load(path)
        return [saved[f"{tokens}.{block}.{name}"] for name in OPERANDS]

    return _against_float32(inputs, True, suite.INT8_TOLERANCE)


def _against_float32(
    inputs: Callable[[], list[mx.array]], causal: bool, tolerance: qsabench.Tolerance
) -> qsabench.Case:
    def in_float32(*operands: mx.array) -> mx.array:
        q, k, v = (head_major(x.astype(mx.float32)) for x in operands)
        return attend(q, k, v, q.shape[-1] ** -0.5, causal)[0].swapaxes(0, 1)

    def ours(*operands: mx.array) -> qsabench.Candidate:
        implementation = choose(*operands, causal=causal).implementation
        return qsabench.Candidate(partial(int8_attention, causal=causal), implementation=implementation)

    return qsabench.Case(
        inputs=inputs,
        control=qsabench.Candidate(in_float32, implementation="MLX's attention in float32"),
        candidates={"int8": qsabench.Deferred(ours)},
        view=lambda y: y.astype(mx.float32),
        tolerance=tolerance,
    )
