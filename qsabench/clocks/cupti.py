"""Collecting the GPU's activity records from CUPTI."""

import ctypes
import importlib.util
import time
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, Self

from qsabench.base.errors import describe

# The kinds of record that occupy the GPU, and what to call those that have no name of their own.
_KINDS = {"CONCURRENT_KERNEL": None, "MEMCPY": "(copy)", "MEMCPY2": "(copy)", "MEMSET": "(fill)"}
_BUFFER_BYTES = 2**18
_FORCED = 1
# CUPTI's clock is held against the host's for this long. Within this share, both count nanoseconds.
_CALIBRATION_NS, _SAME_UNIT = 2_000_000, 0.02


class Span(NamedTuple):
    """In nanoseconds."""

    start: int
    end: int
    name: str = ""


class Tracer:
    """Traces inside a `with` block. While `named` is set, the spans have their kernels' names."""

    def __init__(self) -> None:
        from cupti import cupti

        self.named = False
        self._cupti = cupti
        self._kinds = {int(getattr(cupti.ActivityKind, kind)): label for kind, label in _KINDS.items()}
        self._records: list[Span] = []
        self._ns_a_tick = 1.0

    @staticmethod
    @cache
    def unavailable() -> str | None:
        if not importlib.util.find_spec("cupti"):
            return "it needs an NVIDIA GPU and cupti-python, which the 'cuda' extra installs"
        try:
            with Tracer():
                return None
        except (
            Exception
        ) as error:  # A missing or mismatched library, or another profiler, each in its own way.
            return f"CUPTI did not start ({describe(error)})"

    def __enter__(self) -> Self:
        # torch's profiler takes the callbacks over, and leaves CUPTI counting processor cycles.
        self._cupti.activity_register_callbacks(lambda: (_BUFFER_BYTES, 0), self._receive)
        for kind in self._kinds:
            self._cupti.activity_enable(kind)
        self._ns_a_tick = self._measured_tick()
        return self

    def __exit__(self, *_: object) -> None:
        """Detach CUPTI, which needs an idle GPU.

        Left attached, it slows every launch, and what it keeps of old graphs can break the next traced one.
        """
        importlib.import_module("cuda.bindings.driver").cuCtxSynchronize()
        for kind in self._kinds:
            self._cupti.activity_disable(kind)
        self.collect()
        self._cupti.finalize()

    def collect(self) -> tuple[list[Span], int]:
        """The spans since the last call, and how many more CUPTI had no room for."""
        self._cupti.activity_flush_all(_FORCED)
        dropped = ctypes.c_size_t()
        self._cupti.activity_get_num_dropped_records(0, 0, ctypes.addressof(dropped))
        spans, self._records, scale = self._records, [], self._ns_a_tick
        if scale != 1:
            spans = [Span(int(start * scale), int(end * scale), name) for start, end, name in spans]
        return spans, dropped.value

    def _receive(self, records: Iterable[Any]) -> None:
        for record in records:
            if (kind := record.kind) in self._kinds:
                name = (self._kinds[kind] or _demangled(record.name)) if self.named else ""
                self._records.append(Span(record.start, record.end, name))

    def _measured_tick(self) -> float:
        def both_clocks() -> tuple[int, int]:
            """From the quickest of a few readings, which nothing has interrupted."""
            readings = [
                (time.perf_counter_ns(), self._cupti.get_timestamp(), time.perf_counter_ns()) for _ in "123"
            ]
            before, ticks, after = min(readings, key=lambda reading: reading[2] - reading[0])
            return (before + after) // 2, ticks

        first = both_clocks()
        time.sleep(_CALIBRATION_NS / 1e9)
        last = both_clocks()
        tick = (last[0] - first[0]) / (last[1] - first[1])
        return 1.0 if abs(tick - 1) < _SAME_UNIT else tick


@cache
def _demangled(name: str) -> str:
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    plain: bytes | None = demangle(name.encode(), None, None, ctypes.byref(ctypes.c_int()))
    return plain.decode().removeprefix("void ") if plain and name.startswith("_Z") else name
