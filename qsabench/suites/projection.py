"""The q, k and v projections as three matmuls, against one over concatenated weights."""

import itertools
from functools import partial

import mlx.core as mx

import qsabench
from qsabench.capture.preparation import OPERANDS

VARIANTS = ("kv", "qk", "qkv")


@qsabench.benchmark()
def projection(capture: qsabench.Capture, backend: str) -> qsabench.Case:
    """A variant multiplies once for the projections that it names, and splits the result into views."""
    capture.require("qkv")
    capture = capture.sized_for(backend)
    outputs, width = capture.weight_shape("qkv")
    sizes = _sizes(capture, outputs)
    return qsabench.Case(
        inputs=lambda: (capture["qkv"], *_weights(capture, sizes)),
        control=qsabench.Candidate(_separate, implementation="three matmuls"),
        candidates={names: qsabench.Deferred(partial(_concatenated, names)) for names in VARIANTS},
        flops=2 * capture.shape("qkv")[0] * outputs * width,
    )


def _separate(x: mx.array, *weights: mx.array) -> list[mx.array]:
    return [x @ weight.T for weight in weights]


def _concatenated(names: str, _: mx.array, *weights: mx.array) -> qsabench.Candidate:
    first = OPERANDS.index(names[0])
    last = first + len(names)
    # A model concatenates its weights once, when it loads, so that is not timed.
    joined = mx.concatenate(list(weights[first:last]))
    mx.eval(joined)
    cuts = list(itertools.accumulate(weight.shape[0] for weight in weights[first : last - 1]))

    def run(x: mx.array, *weights: mx.array) -> list[mx.array]:
        together = mx.split(x @ joined.T, cuts, axis=1)
        return [*_separate(x, *weights[:first]), *together, *_separate(x, *weights[last:])]

    return qsabench.Candidate(run, implementation="matmul over concatenated weights")


def _sizes(capture: qsabench.Capture, outputs: int) -> list[int]:
    """How many of the fused weight's rows belong to each of q, k and v."""
    sizes = [outputs // 3] * 3
    if capture.recipe.qkv_layout == "interleaved" or any(name in capture for name in OPERANDS):
        capture.check_attention()
        sizes = [capture.shape(name)[1] * capture.shape(name)[2] for name in OPERANDS]
    elif "out" in capture and capture.shape("out")[1] < outputs:
        # The attention's output is as wide as q. With grouped heads, k and v are narrower.
        q = capture.shape("out")[1]
        sizes = [q, (outputs - q) // 2, (outputs - q) // 2]
        capture.note(f"The capture has no q, k and v. By the width of `out`, they take {sizes} rows.")
    else:
        capture.note("The capture has no q, k and v, so the qkv weight is split into equal thirds.")
    if sum(sizes) != outputs:
        raise qsabench.InputError(
            f"{capture.name}: qkv.weight has {outputs} rows, which do not split into q, k and v of {sizes}. "
            "Save q, k and v with it, as that weight gives them."
        )
    return sizes


def _weights(capture: qsabench.Capture, sizes: list[int]) -> list[mx.array]:
    fused = capture.weight("qkv")
    # An interleaved weight repeats q, k, v for each key head. Thirds are one such group.
    groups = capture.shape("k")[1] if capture.recipe.qkv_layout == "interleaved" else 1
    cuts = list(itertools.accumulate(size // groups for size in sizes[:2]))
    parts = mx.split(fused.reshape(groups, -1, fused.shape[1]), cuts, axis=1)
    return [mx.contiguous(part.reshape(-1, fused.shape[1])) for part in parts]
