"""A benchmark whose true differences are known: chains of one step that differ only in length."""

import itertools
from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx

import qsabench

STEPS = 100
# Extra steps, and so percent. Every other trial has none.
CHANGES = (2, 3, 5, 10)
_MOST_ROUNDS = 50
# With smaller steps, a call's fixed costs would dilute the known change.
_CPU_SIZE, _GPU_SIZE = 2**16, 2**20


def _chain(steps: int, backend: str) -> Callable[[mx.array], mx.array]:
    def run(x: mx.array) -> mx.array:
        # The absolute value of an absolute value is itself, so every length gives the same output.
        for _ in range(steps):
            x = mx.abs(x)
            # Left to itself, MLX sends a GPU 40 to 100 steps at a time, so one more step could cost a whole
            # submission. With one for each, every step costs the same, on the host as on the device.
            if backend != "cpu":
                cast(Any, mx).async_eval(x)
        return x

    return run


@qsabench.benchmark()
def calibration(backend: str) -> qsabench.Case:
    extras = [extra for change in CHANGES for extra in (0, change)] * _MOST_ROUNDS
    numbers = itertools.count()
    return qsabench.Case(
        inputs=lambda: [mx.random.normal((_CPU_SIZE if backend == "cpu" else _GPU_SIZE,))],
        control=_chain(STEPS, backend),
        candidates={
            "chain": [
                qsabench.Candidate(
                    _chain(STEPS + extra, backend), params={"number": next(numbers), "extra": extra}
                )
                for extra in extras
            ]
        },
    )


@qsabench.benchmark()
def across_processes(backend: str) -> qsabench.Case:
    case = calibration(backend)
    return qsabench.Case(inputs=case.inputs, control=case.control)
