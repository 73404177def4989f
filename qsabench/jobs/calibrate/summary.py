"""What a calibration's trials say."""

import math
import statistics
from collections.abc import Sequence

from qsabench.result.calibration import Detection
from qsabench.result.trial import Trial

# A change is resolved when this share of its trials find it.
_RELIABLE = 0.8
# A gate's mean over several pairs stays well inside this many of one pair's standard deviations.
_SPREADS = 2.0


def detections(trials: Sequence[Trial]) -> list[Detection]:
    """One for each amount of extra work, from none upwards. The wrong sign finds nothing."""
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
