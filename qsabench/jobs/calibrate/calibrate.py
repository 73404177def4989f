"""Running pairs whose true difference is known, and seeing what the harness makes of them."""

import math
import statistics
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError
from qsabench.checks.failure import Failed
from qsabench.jobs.calibrate.requests import measure_floor, measure_peaks
from qsabench.jobs.flags import Flags, make_job
from qsabench.jobs.gate import sides
from qsabench.jobs.gate.gate import GateRules, run_gate
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.peaks import remember_peaks
from qsabench.jobs.progress import Progress
from qsabench.jobs.run import measure_planned
from qsabench.jobs.select import selected_trials
from qsabench.result.calibration import Calibration, detections, smallest_resolved, suggested_threshold
from qsabench.result.trial import Trial
from qsabench.worker.cleanup import scratch_folder
from qsabench.worker.client import WorkerClient

WORKLOAD = str(Path(__file__).with_name("workload.py"))
# A sixth of a run's default, so that enough trials fit. A run therefore resolves somewhat more.
_BUDGET_S = 0.5
_SHARE_IN_ONE_PROCESS = 0.7
_ONE_ROUND = 8
_PAIRS = 5


def calibrate(seconds: float, options: dict[str, Any], progress: Progress) -> Calibration:
    """Measure for about `seconds` what this machine can resolve. `options` are measuring settings."""
    job = make_job(WORKLOAD, Flags(filters=["calibration/*"], measure={"budget": _BUDGET_S, **options}))
    end = time.monotonic() + _SHARE_IN_ONE_PROCESS * seconds
    try:
        with WorkerClient(job) as client, gpu_lock([client], progress):
            floor, trials = client.ask(measure_floor), _measure_until(end, client, progress)
            progress.working_on("peak rates")
            peaks = client.ask(measure_peaks)
    except Failed as failed:
        raise InputError(f"The calibration could not run. {failed}") from None
    spread = _process_spread(options, progress)

    unchanged, *changed = detections(trials)
    warnings = {each.code: each for trial in trials for each in trial.warnings}
    unsaved = remember_peaks(client.opened.environment, peaks)
    return Calibration(
        false_alarm_rate=unchanged.flagged / unchanged.trials,
        smallest_resolved_pct=smallest_resolved(changed),
        process_spread_pct=spread,
        suggested_threshold_pct=suggested_threshold(changed, spread),
        threshold=job.settings.threshold,
        budget=job.settings.budget,
        peaks=peaks,
        detections=[unchanged, *changed],
        warnings=[*client.opened.warnings, *warnings.values(), *unsaved],
        environment=client.opened.environment.model_copy(update={"git": None}),
        **asdict(floor),
    )


def _measure_until(end: float, client: WorkerClient, progress: Progress) -> list[Trial]:
    trials: list[Trial] = []
    total = max(1, math.ceil(end - time.monotonic()))
    for each in selected_trials(client):
        left = end - time.monotonic()
        if left < 0 and len(trials) >= _ONE_ROUND:
            break
        progress.begin(total, int(total - max(left, 0)))
        progress.working_on("pairs in one process")
        trial, _ = measure_planned(client, each)
        if trial.status != "ok":
            raise InputError(f"The calibration's own benchmark failed: {trial.error}")
        trials.append(trial)
    return trials


def _process_spread(options: dict[str, Any], progress: Progress) -> float:
    """How much two processes that run the same code differ, in percent, as a gate sees it."""
    # Nothing is the same within a threshold of zero, so every pair is run.
    job = make_job(WORKLOAD, Flags(filters=["across_processes/*"], measure={**options, "threshold": 0}))
    pair = sides.WorkerPair(WorkerClient(job), WorkerClient(job))
    with scratch_folder() as scratch:
        (row,) = run_gate(pair, GateRules(strict=True, pairs=_PAIRS), scratch, progress).rows
    if not row.arms:
        raise InputError(f"The calibration's own benchmark failed: {row.reason}")
    return math.sqrt(statistics.fmean(change**2 for change in row.arms["control"].pair_changes_pct))
