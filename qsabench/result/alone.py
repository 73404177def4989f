"""The times of a function without a rival: those of `timeit`, and of a trial without a candidate."""

import statistics
from collections.abc import Sequence
from typing import Any, Self

from qsabench.base.units import duration, figure
from qsabench.result.trial import SELF, SIDES, Amount, Caution, Record, Time, Times, Trial, notebook_html
from qsabench.stats.alone import median_interval


class SoloTiming(Record):
    """One call's time. `median_ci` is the 95% interval of `median_ms`, and `samples_ms` are in run order."""

    name: str
    median_ms: Time
    median_ci: tuple[float, float] | None = None
    mean_ms: Time
    min_ms: Time
    samples_ms: Times = []
    clock: str = "wall"
    repeats: int = 1
    tflop_per_s: Amount | None = None
    gb_per_s: Amount | None = None
    warnings: list[Caution] = []

    @classmethod
    def of(
        cls,
        name: str,
        samples: Sequence[float],
        tick_ms: float,
        flops: float | None = None,
        bytes: float | None = None,
        **fields: Any,
    ) -> Self:
        median, interval = median_interval(samples, tick_ms)
        return cls(
            name=name,
            median_ms=median,
            median_ci=interval,
            mean_ms=statistics.fmean(samples),
            min_ms=min(samples),
            samples_ms=list(samples),
            tflop_per_s=flops / median / 1e9 if flops else None,
            gb_per_s=bytes / median / 1e6 if bytes else None,
            **fields,
        )

    def __str__(self) -> str:
        interval = " ({} to {})".format(*map(duration, self.median_ci)) if self.median_ci else ""
        parts = [f"{self.name}: {duration(self.median_ms)}{interval}"]
        rates = {"TFLOP/s": self.tflop_per_s, "GB/s": self.gb_per_s}
        parts += [f"{figure(rate)} {unit}" for unit, rate in rates.items() if rate]
        parts.append(f"{len(self.samples_ms):,} samples by the {self.clock} clock")
        if self.warnings:
            parts.append(f"warnings: {' '.join(each.code for each in self.warnings)}")
        return ", ".join(parts)

    def __repr__(self) -> str:
        return f"<SoloTiming {self}>"

    def _repr_html_(self) -> str:
        return notebook_html(self)


def is_alone(trial: Trial) -> bool:
    """Whether both of its arms are the control. Older files do not say whether the code is the same."""
    return trial.variant == SELF and (
        trial.same_as_control or "same_as_control" not in trial.model_fields_set
    )


def solo_timing(trial: Trial) -> SoloTiming | None:
    """Both arms' samples together, for a timed trial that `is_alone`."""
    if not (is_alone(trial) and trial.status == "ok" and trial.control and trial.candidate):
        return None
    left = dict(zip(SIDES, (iter(trial.control.samples_ms), iter(trial.candidate.samples_ms)), strict=True))
    samples = [ms for side in trial.order if (ms := next(left[side], None))]
    samples += [ms for rest in left.values() for ms in rest]
    if not samples and trial.candidate.median_ms:
        samples = [trial.candidate.median_ms]
    return SoloTiming.of(trial.id, samples, trial.tick_ms, trial.flops, trial.bytes) if samples else None
