"""Calling a function and waiting until its work is really done."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx

from qsabench.arrays import is_torch
from qsabench.timing.tree import collect, output_leaves

# Calls the function so many times, waits for all of the work, and returns the last outputs.
Call = Callable[[int], Any]


def finish(leaves: Iterable[Any]) -> None:
    """Wait for these arrays, whatever their framework."""
    leaves = list(leaves)
    mx.eval([leaf for leaf in leaves if isinstance(leaf, mx.array)])
    mx.synchronize()
    for wait in _torch_waits(leaves):
        wait()


def call_once(fn: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """`fn`'s outputs, evaluated. Raises `NothingToEvaluate` unless they are arrays."""
    outputs = fn(*inputs)
    finish(output_leaves(outputs).values())
    return outputs


def timed_call(fn: Callable[..., Any], inputs: Sequence[Any], example: Any) -> Call:
    """What the clock spans. `example` is an earlier output, which shows the frameworks to wait for."""
    leaves = list(output_leaves(example).values())
    waits = _torch_waits(leaves)
    start: Callable[[Any], None] = mx.async_eval
    array, synchronize, evaluate = mx.array, mx.synchronize, mx.eval

    def call_eager(repeats: int) -> Any:
        while repeats > 1:
            fn(*inputs)
            repeats -= 1
        outputs = fn(*inputs)
        for wait in waits:
            wait()
        return outputs

    def call_lazy(repeats: int) -> Any:
        # Each call is submitted by itself: in one graph, MLX would run the repeats side by side.
        while True:
            outputs = fn(*inputs)
            arrays = outputs if type(outputs) is array else collect(outputs, array, [])
            start(arrays)
            repeats -= 1
            if not repeats:
                break
        # `synchronize` is the steadier wait, but covers one stream. `evaluate` covers the others.
        synchronize()
        evaluate(arrays)
        for wait in waits:
            wait()
        return outputs

    return call_lazy if any(isinstance(leaf, array) for leaf in leaves) else call_eager


def _torch_waits(leaves: Iterable[Any]) -> list[Callable[[], None]]:
    kinds = {leaf.device.type for leaf in leaves if is_torch(leaf)} - {"cpu"}
    return [getattr(sys.modules["torch"], kind).synchronize for kind in kinds]
