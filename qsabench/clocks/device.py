"""The device clock: how long an NVIDIA GPU is busy, from CUPTI's activity records."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

from qsabench.base.errors import describe
from qsabench.clocks.calls import Call
from qsabench.clocks.wall import Clock, Reading

_KINDS = ("CONCURRENT_KERNEL", "MEMCPY", "MEMCPY2", "MEMSET")
_BUFFER_BYTES = 2**18
_FORCED = 1

Span = tuple[int, int]
# CUPTI's callbacks are registered once a process, and add (start, end) pairs in nanoseconds here.
_spans: list[Span] = []


class DeviceClock(Clock):
    """Sees the kernels, copies and fills of every framework in the process, in CUDA graphs too."""

    name = "device"
    # The step of a Hopper GPU's timestamps.
    tick_ms = 32e-6
    counts_host = False
    batch_seconds = 0.03

    def __init__(self, wall: Clock, cupti: Any) -> None:
        super().__init__(wall)
        self._cupti = cupti
        self._record_counts: dict[tuple[Call, int], int] = {}
        self._regular = True

    @classmethod
    def unavailable(cls) -> str | None:
        found = _registered()
        return found if isinstance(found, str) else None

    @classmethod
    @contextmanager
    def running(cls, wall: Clock) -> Iterator[Clock]:
        """Tracing slows every launch, so it is on only inside this block."""
        cupti = _registered()
        kinds = [getattr(cupti.ActivityKind, name) for name in _KINDS]
        for kind in kinds:
            cupti.activity_enable(kind)
        try:
            yield cls(wall, cupti)
        finally:
            for kind in kinds:
                cupti.activity_disable(kind)
            cupti.activity_flush_all(_FORCED)
            _spans.clear()

    def time(self, call: Call, repeats: int) -> Reading:
        (wall,), spans = self._trace([call], repeats)
        self._record_counts[call, repeats] = len(spans)
        return Reading(busy_time(spans) / 1e6, wall.wall_ms)

    def time_each(self, calls: Sequence[Call], repeats: int) -> list[Reading]:
        """Collecting records costs milliseconds and slows the next launch, so it is done once for all.

        Each call has ended before the next begins, so the records, in order of time, are dealt out by
        how many each call left when it was timed alone. If they do not add up, every call is from then on.
        """
        counts = [self._record_counts.get((call, repeats), 0) for call in calls]
        if self._regular and all(counts):
            walls, spans = self._trace(calls, repeats)
            if shares := dealt_out(spans, counts):
                return [
                    Reading(busy_time(share) / 1e6, wall.wall_ms)
                    for share, wall in zip(shares, walls, strict=True)
                ]
            self._regular = False
        return [self.time(call, repeats) for call in calls]

    def _trace(self, calls: Sequence[Call], repeats: int) -> tuple[list[Reading], list[Span]]:
        self._cupti.activity_flush_all(_FORCED)
        _spans.clear()
        walls = self.wall.time_each(calls, repeats)
        self._cupti.activity_flush_all(_FORCED)
        return walls, sorted(_spans)


def dealt_out(spans: Sequence[Span], counts: Sequence[int]) -> list[Sequence[Span]] | None:
    """Sorted `spans` in runs of these lengths, unless that leaves some over or makes two runs overlap."""
    if len(spans) != sum(counts) or not spans[0][0]:
        return None
    shares = [spans[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
    apart = all(max(end for _, end in first) <= second[0][0] for first, second in pairwise(shares))
    return shares if apart else None


def busy_time(spans: Iterable[Span]) -> int:
    """The length of the union of `spans`: kernels that overlap count once, and gaps not at all."""
    busy = reached = 0
    for start, end in sorted(spans):
        # A record that was flushed before it was complete has no timestamps.
        if start:
            busy += max(0, end - max(start, reached))
            reached = max(reached, end)
    return busy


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
