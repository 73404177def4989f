"""The device clock: how long an NVIDIA GPU is busy, from CUPTI's activity records."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, pairwise

from qsabench import arrays
from qsabench.clocks.calls import Call
from qsabench.clocks.cupti import Span, Tracer
from qsabench.clocks.wall import Clock, LostReading, Reading


class DeviceClock(Clock):
    """Sees the kernels, copies and fills of every framework in the process, in CUDA graphs too."""

    name = "device"
    # The step of a Hopper GPU's timestamps.
    tick_ms = 32e-6
    counts_host = False
    batch_seconds = 0.03
    # It stays set if an error ends the tracing.
    is_tracing = False

    def __init__(self, wall: Clock, tracer: Tracer) -> None:
        super().__init__(wall)
        self._tracer = tracer
        self._record_counts: dict[tuple[Call, int], int] = {}
        self._regular = True

    @classmethod
    def unavailable(cls) -> str | None:
        return Tracer.unavailable()

    @classmethod
    @contextmanager
    def running(cls, wall: Clock) -> Iterator[Clock]:
        """Tracing slows every launch, so it is on only inside this block."""
        cls.is_tracing = True
        with Tracer() as tracer, ExitStack() as stack:
            for library in arrays.loaded():
                stack.enter_context(library.traced())
            yield cls(wall, tracer)
        cls.is_tracing = False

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

    def kernels(self, call: Call, repeats: int) -> list[tuple[str, float]]:
        spans = self._trace([call], repeats, named=True)[1]
        return [(span.name, (span.end - span.start) / 1e6) for span in spans]

    def _trace(
        self, calls: Sequence[Call], repeats: int, named: bool = False
    ) -> tuple[list[Reading], list[Span]]:
        self._tracer.collect()
        self._tracer.named = named
        walls = self.wall.time_each(calls, repeats)
        spans, dropped = self._tracer.collect()
        # A record that was flushed before it was complete has no timestamps.
        if dropped or not all(0 < span.start <= span.end for span in spans):
            raise LostReading("CUPTI keeps losing records or their timestamps. Use --clock queued.")
        return walls, sorted(spans)


def dealt_out(spans: Sequence[Span], counts: Sequence[int]) -> list[Sequence[Span]] | None:
    """Sorted `spans` in runs of these lengths, unless that leaves some over or makes two runs overlap."""
    if len(spans) != sum(counts):
        return None
    shares = [spans[start:end] for start, end in pairwise(accumulate(counts, initial=0))]
    apart = all(max(span.end for span in first) <= second[0].start for first, second in pairwise(shares))
    return shares if apart else None


def busy_time(spans: Iterable[Span]) -> int:
    """The length of the union of `spans`: kernels that overlap count once, and gaps not at all."""
    busy = reached = 0
    for start, end, _ in sorted(spans):
        busy += max(0, end - max(start, reached))
        reached = max(reached, end)
    return busy
