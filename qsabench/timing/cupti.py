"""The device clock: how long an NVIDIA GPU is busy, from CUPTI's activity records."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

from qsabench.base.errors import describe
from qsabench.timing.calls import Call
from qsabench.timing.clocks import Clock, Reading

_KINDS = ("CONCURRENT_KERNEL", "MEMCPY", "MEMCPY2", "MEMSET")
_BUFFER_BYTES = 2**18
_FORCED = 1
# CUPTI's callbacks are registered once a process, and add (start, end) pairs in nanoseconds here.
_spans: list[tuple[int, int]] = []


class DeviceClock:
    """Sees the kernels, copies and fills of every framework in the process, in CUDA graphs too."""

    name: Literal["device"] = "device"
    # The step of a Hopper GPU's timestamps.
    tick_ms = 32e-6

    def __init__(self, wall: Clock, cupti: Any) -> None:
        self._wall = wall
        self._cupti = cupti

    def seconds(self) -> float:
        return self._wall.seconds()

    def time(self, call: Call, repeats: int) -> Reading:
        self._cupti.activity_flush_all(_FORCED)
        _spans.clear()
        wall = self._wall.time(call, repeats)
        self._cupti.activity_flush_all(_FORCED)
        return Reading(busy_time(_spans) / 1e6, wall.wall_ms)


def busy_time(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the union of `spans`: kernels that overlap count once, and gaps not at all."""
    busy = reached = 0
    for start, end in sorted(spans):
        # A record that was flushed before it was complete has no timestamps.
        if start:
            busy += max(0, end - max(start, reached))
            reached = max(reached, end)
    return busy


def unavailable() -> str | None:
    """Why there is no device clock, if there is none."""
    found = _registered()
    return found if isinstance(found, str) else None


@contextmanager
def device_clock(wall: Clock) -> Iterator[DeviceClock]:
    """Tracing slows every launch, so it is on only inside this block."""
    cupti = _registered()
    kinds = [getattr(cupti.ActivityKind, name) for name in _KINDS]
    for kind in kinds:
        cupti.activity_enable(kind)
    try:
        yield DeviceClock(wall, cupti)
    finally:
        for kind in kinds:
            cupti.activity_disable(kind)
        cupti.activity_flush_all(_FORCED)
        _spans.clear()


@cache
def _registered() -> Any:
    """The CUPTI module, or the reason why it cannot be used."""
    try:
        from cupti import cupti

        cupti.activity_register_callbacks(
            lambda: (_BUFFER_BYTES, 0),
            lambda records: _spans.extend((record.start, record.end) for record in records),
        )
        cupti.activity_enable(cupti.ActivityKind.CONCURRENT_KERNEL)
        cupti.activity_disable(cupti.ActivityKind.CONCURRENT_KERNEL)
    except ImportError:
        return "it needs an NVIDIA GPU and cupti-python, which the 'cuda' extra installs"
    except Exception as error:  # A missing or mismatched library, or another profiler, each in its own way.
        return f"CUPTI did not start ({describe(error)})"
    return cupti
