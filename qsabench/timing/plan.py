"""Warming two arms up and choosing how to sample them."""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import mlx.core as mx

from qsabench.arrays import is_torch
from qsabench.base.errors import InputError
from qsabench.machine.backend import active_backend
from qsabench.result.settings import Settings
from qsabench.result.trial import Side
from qsabench.timing import cupti
from qsabench.timing.arms import Arm, Failure
from qsabench.timing.calls import timed_call
from qsabench.timing.clocks import Clock, Reading
from qsabench.timing.cold_cache import evictor
from qsabench.timing.one_core import on_one_core
from qsabench.timing.sampling import warm_up
from qsabench.timing.timer import Timer, queue_length, repeats_for

# Past both of these, the host does most of the work, and the GPU's share says little about the call.
_HOST_SHARE = 0.9
_HOST_MS = 5.0


def check_settings(settings: Settings) -> None:
    """Refuse settings that cannot work on this machine."""
    if settings.clock == "device" and (reason := cupti.unavailable()):
        raise InputError(f"--clock device is not available: {reason}. Use --clock wall.")
    if settings.sustain and settings.cache == "cold":
        raise InputError("--sustain runs calls back to back, so it cannot have --cache cold. Choose one.")
    if (settings.repeats or 1) > 1 and settings.cache == "cold":
        raise InputError("Repeated calls find the caches warm, so --cache cold cannot have --repeats.")


@contextmanager
def warmed_timer(arms: Mapping[Side, Arm], settings: Settings, wall: Clock) -> Iterator[Timer]:
    """Warm `arms` up, and give the timer for their samples."""
    pinned = settings.one_core and active_backend() == "cpu"
    with on_one_core() if pinned else nullcontext(), ExitStack() as tracing:
        clock = wall
        on_gpu = all(any(map(_is_on_gpu, arm.raw_leaves.values())) for arm in arms.values())
        if settings.clock == "device" or (settings.clock == "auto" and on_gpu and not cupti.unavailable()):
            clock = tracing.enter_context(cupti.device_clock(wall))
        calls = {side: arm.call for side, arm in arms.items()}
        warmed = warm_up(clock, calls, settings)
        single = [warmed.get(side) or clock.time(call, 1) for side, call in calls.items()]

        if settings.clock == "device" and not all(reading.ms for reading in single):
            raise Failure("invalid", "One side does no work on the GPU, so --clock device cannot time it.")
        if settings.clock == "auto" and clock is not wall and not all(map(is_gpu_work, single)):
            tracing.close()
            clock, single = wall, [wall.time(call, 1) for call in calls.values()]
        yield make_timer(clock, _repeats(clock, arms, single, settings), arms, settings)


def make_timer(clock: Clock, repeats: int, arms: Mapping[Side, Arm], settings: Settings) -> Timer:
    on_gpu = any(_is_on_gpu(leaf) for arm in arms.values() for leaf in arm.raw_leaves.values())
    return Timer(clock, repeats, evictor(on_gpu) if settings.cache == "cold" else None, settings.sustain)


def empty_call_ms(arm: Arm, clock: Clock, repeats: int) -> float:
    """The wall time of a call that only returns the outputs that `arm` has already computed."""
    call = timed_call(lambda: arm.example, (), arm.example)
    return statistics.median(clock.time(call, repeats).wall_ms for _ in range(5)) / repeats


def _repeats(clock: Clock, arms: Mapping[Side, Arm], single: list[Reading], settings: Settings) -> int:
    if settings.repeats:
        return settings.repeats
    if settings.sustain:
        return queue_length(single, settings.sustain)
    if settings.cache == "cold":
        return 1
    return repeats_for(clock, single, max(empty_call_ms(arm, clock, 1) for arm in arms.values()))


def _is_on_gpu(leaf: Any) -> bool:
    if isinstance(leaf, mx.array):
        return active_backend() != "cpu"
    return is_torch(leaf) and leaf.device.type != "cpu"


def is_gpu_work(reading: Reading) -> bool:
    host_ms = reading.wall_ms - reading.ms
    return reading.ms > 0 and not (host_ms > _HOST_MS and host_ms > _HOST_SHARE * reading.wall_ms)
