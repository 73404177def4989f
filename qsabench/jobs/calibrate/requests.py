"""The worker's part of a calibration: the least time that a clock reads, and the device's highest rates."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from qsabench.case.case import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.timer import Timer
from qsabench.machine.backend import active_backend
from qsabench.result.schema import Peaks
from qsabench.trial.plan import clocks_for, warmed_timer
from qsabench.trial.setup import Setup
from qsabench.worker.session import Session

# Does a piece of work so many times, and waits for it.
Work = Callable[[int], object]

# Several times any last-level cache.
_CPU_COPY_BYTES, _GPU_COPY_BYTES = 2**28, 2**29
# Matrices grow until a product takes this long, which keeps a slow device's calibration short.
_WIDTHS = (512, 1024, 2048, 4096, 8192)
_LONGEST_PRODUCT_S = 0.01
_COPY_S, _EACH_WIDTH_S = 0.5, 0.2
# A batch of this length buries its launch and its wait.
_BATCH_S, _MOST_REPEATS = 0.03, 256


def measure_peaks(session: Session) -> Peaks:
    """The device's peak rates. A CPU's come from NumPy, since MLX reaches a small part of them on Linux."""
    if active_backend() == "cpu":
        size, copy, product, dtype = _CPU_COPY_BYTES, _cpu_copy, _cpu_product, "float32"
    else:
        size, copy, product, dtype = _GPU_COPY_BYTES, _gpu_copy, _gpu_product, "bfloat16"
    bytes_per_s, flops_per_s = 2 * size / _quickest(copy(size), _COPY_S), 0.0
    for width in _WIDTHS:
        seconds = _quickest(product(width), _EACH_WIDTH_S)
        flops_per_s = max(flops_per_s, 2 * width**3 / seconds)
        if seconds > _LONGEST_PRODUCT_S:
            break
    return Peaks(copy_gb_per_s=bytes_per_s / 1e9, matmul_tflop_per_s=flops_per_s / 1e12, matmul_dtype=dtype)


def _quickest(work: Work, budget_s: float) -> float:
    """The seconds that `work` takes each time, in the quickest of some batches."""
    work(1)
    best, repeats, end = math.inf, 1, time.perf_counter() + budget_s
    while (start := time.perf_counter()) < end or math.isinf(best):
        work(repeats)
        best = min(best, (time.perf_counter() - start) / repeats)
        repeats = min(math.ceil(_BATCH_S / best), _MOST_REPEATS)
    return best


def _cpu_copy(size: int) -> Work:
    source, target = np.ones(size, np.uint8), np.empty(size, np.uint8)

    def work(repeats: int) -> None:
        for _ in range(repeats):
            target[:] = source

    return work


def _cpu_product(width: int) -> Work:
    a, b, out = np.random.default_rng(0).random((3, width, width), np.float32)
    return lambda repeats: [np.matmul(a, b, out=out) for _ in range(repeats)]


def _gpu_copy(size: int) -> Work:
    import mlx.core as mx

    # MLX shares a buffer where it could copy it. Negating reads and writes every byte once.
    return _chain(mx.negative, mx.arange(size // 4, dtype=mx.float32))


def _gpu_product(width: int) -> Work:
    import mlx.core as mx

    # Random values draw the power that real ones do, and at this scale a chain's stay finite.
    matrix = (mx.random.normal((width, width)) / math.sqrt(width)).astype(mx.bfloat16)
    return _chain(matrix.__matmul__, matrix)


def _chain(step: Callable[[Any], Any], start: Any) -> Work:
    import mlx.core as mx

    def work(repeats: int) -> None:
        value = start
        for _ in range(repeats):
            value = step(value)
        mx.eval(value)

    return work


@dataclass(frozen=True)
class ClockFloor:
    """The clock's step, and the time that it gives the smallest piece of work."""

    clock: str
    tick_ms: float
    floor_ms: float


def measure_floor(session: Session, clock: str | None = None) -> ClockFloor:
    """Time the smallest piece of work by the `clock` of this name, or else by the job's."""
    import mlx.core as mx

    settings = session.job.settings.model_copy(update={"clock": clock} if clock else {})
    setup = Setup(Case(control=mx.abs), GuardedInputs([mx.zeros(16)]), settings)
    side = setup.bind("control", Candidate(mx.abs))
    with warmed_timer(clocks_for([side], setup)[-1], [side], setup) as timer:
        assert timer
        # A queue of one call would only be the wall clock.
        sampler = timer if timer.clock.name == "queued" else Timer(timer.clock)
        least = min(sampler.sample(side.work).ms for _ in range(50))
    return ClockFloor(timer.clock.name, timer.clock.tick_ms, least)
