"""What `calibrate` gives, and how that follows from its trials."""

import math
import statistics
from collections.abc import Sequence

from qsabench.result.schema import Environment, Peaks
from qsabench.result.trial import Caution, Record, Trial

FORMAT = "qsabench-calibration/1"
# A change is resolved when this share of its trials find it.
_RELIABLE = 0.8
# A gate's mean over several pairs stays well inside this many of one pair's standard deviations.
_SPREADS = 2.0


class Detection(Record):
    """Trials whose candidate does `change_pct` more work. `flagged` of them were called slower, or, with
    no change, faster or slower."""

    change_pct: float
    trials: int
    flagged: int
    measured_pct: float


class Calibration(Record):
    format: str = FORMAT
    false_alarm_rate: float
    smallest_resolved_pct: float | None
    clock: str
    tick_ms: float
    floor_ms: float
    process_spread_pct: float
    suggested_threshold_pct: float
    threshold: float
    budget: float
    peaks: Peaks | None = None
    detections: list[Detection]
    warnings: list[Caution]
    environment: Environment


def detections(trials: Sequence[Trial]) -> list[Detection]:
    """A detection for each amount of extra work, from none upwards. The wrong sign finds nothing."""
    found = []
    for extra in sorted({trial.params["extra"] for trial in trials}):
        group = [trial for trial in trials if trial.params["extra"] == extra]
        flagged = sum(trial.verdict in (("slower",) if extra else ("slower", "faster")) for trial in group)
        measured = statistics.median(100 * (1 / (trial.speedup or 1) - 1) for trial in group)
        found.append(Detection(change_pct=extra, trials=len(group), flagged=flagged, measured_pct=measured))
    return found


def smallest_resolved(changed: Sequence[Detection]) -> float | None:
    """The smallest change that is found reliably, as every larger one must be too."""
    resolved = None
    for each in reversed(changed):
        if each.flagged < _RELIABLE * each.trials:
            break
        resolved = each.change_pct
    return resolved


def suggested_threshold(changed: Sequence[Detection], process_spread_pct: float) -> int:
    """A whole percent above the noise within one process and between two."""
    within = smallest_resolved(changed) or 2 * changed[-1].change_pct
    return math.ceil(max(_SPREADS * process_spread_pct, within))
