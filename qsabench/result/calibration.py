"""What `calibrate` gives."""

from qsabench.result.schema import Environment
from qsabench.result.trial import Caution, Record

FORMAT = "qsabench-calibration/1"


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
    detections: list[Detection]
    warnings: list[Caution]
    environment: Environment
