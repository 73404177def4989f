"""Running pairs whose true difference is known, and seeing what the harness makes of them."""

import math
import statistics
import time
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError
from qsabench.calibrate.summary import detections, smallest_resolved, suggested_threshold
from qsabench.gate import sides
from qsabench.gate.export import scratch_folder
from qsabench.gate.gate import Rules, run_gate
from qsabench.result.calibration import Calibration
from qsabench.result.trial import Trial
from qsabench.runner.bench import Bench
from qsabench.runner.gpu_turn import gpu_turn
from qsabench.runner.job import Flags, make_job
from qsabench.runner.messages import Measured
from qsabench.runner.process import Launch, WorkerDied
from qsabench.runner.progress import Progress
from qsabench.runner.select import selected_trials

_WORKLOAD = str(Path(__file__).with_name("workload.py"))
_SESSION = "qsabench.calibrate.floor:FloorSession"
# A sixth of a run's default, so that enough trials fit. A run therefore resolves somewhat more.
_BUDGET_S = 0.5
_SHARE_IN_ONE_PROCESS = 0.7
_ONE_ROUND = 8
_PAIRS = 5


def calibrate(seconds: float, options: dict[str, Any], progress: Progress) -> Calibration:
    """`options` are measuring settings."""
    job = make_job(_WORKLOAD, Flags(filters=["calibration/*"], measure={"budget": _BUDGET_S, **options}))
    end = time.monotonic() + _SHARE_IN_ONE_PROCESS * seconds
    try:
        with Bench(job, Launch(), _SESSION) as bench, gpu_turn([bench], progress):
            floor, trials = bench.ask("floor"), _measure_until(end, bench, progress)
    except WorkerDied as death:
        raise InputError(f"The calibration could not run. {death.message}") from None
    spread = _process_spread(options, progress)

    unchanged, *changed = detections(trials)
    warnings = {each.code: each for trial in trials for each in trial.warnings}
    return Calibration(
        false_alarm_rate=unchanged.flagged / unchanged.trials,
        smallest_resolved_pct=smallest_resolved(changed),
        process_spread_pct=spread,
        suggested_threshold_pct=suggested_threshold(changed, spread),
        threshold=job.settings.threshold,
        budget=job.settings.budget,
        detections=[unchanged, *changed],
        warnings=[*bench.opened.warnings, *warnings.values()],
        environment=bench.opened.environment.model_copy(update={"git": None}),
        **floor,
    )


def _measure_until(end: float, bench: Bench, progress: Progress) -> list[Trial]:
    trials: list[Trial] = []
    total = max(1, math.ceil(end - time.monotonic()))
    for each in selected_trials(bench):
        left = end - time.monotonic()
        if left < 0 and len(trials) >= _ONE_ROUND:
            break
        progress.begin(total, int(total - max(left, 0)))
        progress.working_on("pairs in one process")
        trial = Measured.model_validate(bench.ask("measure", case=each.case, trial=each.trial)).trial
        if trial.status != "ok":
            raise InputError(f"The calibration's own benchmark failed: {trial.error}")
        trials.append(trial)
    return trials


def _process_spread(options: dict[str, Any], progress: Progress) -> float:
    """How much two processes that run the same code differ, in percent, as a gate sees it."""
    # Nothing is the same within a threshold of zero, so every pair is run.
    job = make_job(_WORKLOAD, Flags(filters=["across_processes/*"], measure={**options, "threshold": 0}))
    pair = sides.Pair(Bench(job, Launch(), sides.SESSION), Bench(job, Launch(), sides.SESSION))
    with scratch_folder() as scratch:
        (row,) = run_gate(pair, Rules(strict=True, pairs=_PAIRS), scratch, progress).rows
    if not row.arms:
        raise InputError(f"The calibration's own benchmark failed: {row.reason}")
    return math.sqrt(statistics.fmean(change**2 for change in row.arms["control"].pair_changes_pct))
