"""One side of `compare`: a result, or a folder of repeated runs pooled into one."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qsabench.base.errors import InputError
from qsabench.base.privacy import public_path
from qsabench.result.derive import stored_estimate
from qsabench.result.read import read_result
from qsabench.result.sameness import same_device
from qsabench.result.schema import Result
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Arm, Trial
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, Estimate, mean_estimate


@dataclass(frozen=True)
class Runs:
    """`first` has no trials. `advisory` has the ids of those with too few blocks to fail a gate."""

    name: str
    first: Result
    complete: bool
    trials: dict[str, Trial]
    advisory: set[str]


def read_runs(path: Path) -> Runs:
    files = [path]
    if path.is_dir():
        files = sorted(
            file for file in path.iterdir() if file.suffix.lower() == ".json" and file.name[0] != "."
        )
        if not files:
            raise InputError(f"{path} has no .json results. Give a result, or a folder of repeated runs.")
    first, complete = None, True
    repeats: dict[str, list[Trial]] = {}
    blocks: dict[str, int] = {}
    for file in files:
        result = read_result(file)
        first = first or result.model_copy(update={"trials": []})
        if difference := _difference(first, result):
            raise InputError(
                f"{files[0]} and {file} differ in their {difference}, so they are not repeats of one run. "
                "Move one of them out of the folder."
            )
        complete &= result.complete
        for trial in result.trials:
            blocks[trial.id] = blocks.get(trial.id, 0) + trial.blocks
            repeats.setdefault(trial.id, []).append(_without_samples(trial))
    assert first
    trials = {identifier: _pooled(runs) for identifier, runs in repeats.items()}
    advisory = {identifier for identifier, count in blocks.items() if 0 < count < FEWEST_TRUSTED_BLOCKS}
    return Runs(public_path(str(path)), first, complete, trials, advisory)


def _difference(first: Result, other: Result) -> str | None:
    if not same_device(first.environment, other.environment):
        return "device"
    settings = [result.settings or Settings() for result in (first, other)]
    modes = (name for name in ("cache", "sustain") if len({getattr(each, name) for each in settings}) > 1)
    return next((f"--{name}" for name in modes), None)


def _without_samples(trial: Trial) -> Trial:
    arms: dict[str, Arm] = {side: Arm(median_ms=trial.median_ms(side)) for side in SIDES}
    return trial.model_copy(update={"order": [], **arms})


def _pooled(runs: list[Trial]) -> Trial:
    """A failure in any run stands. Otherwise the interval also covers how much the runs disagree."""
    if failed := [run for run in runs if run.failed]:
        return failed[0]
    runs = [run for run in runs if run.status == "ok"] or runs
    # The two clocks time different things, so only the runs with the commoner one count.
    clock = statistics.mode(run.clock for run in runs)
    runs = [run for run in runs if run.clock == clock]
    estimates = [found for run in runs if (found := stored_estimate(run))]
    if len(estimates) < 2:
        return runs[0]
    across = mean_estimate(np.array([each.log_speedup for each in estimates]))
    within = math.hypot(*(each.half_width for each in estimates)) / len(estimates)
    pooled = Estimate(across.log_speedup, max(across.half_width, within), across.count)
    arms: dict[str, Arm] = {
        side: Arm(median_ms=statistics.median(run.median_ms(side) or 0 for run in runs)) for side in SIDES
    }
    worst = max(runs, key=lambda run: run.relative_rmse or 0)
    # Repeats may differ in --seed. Two folders have the same inputs if they have the same set of them.
    hashes = " ".join(sorted({run.input_hash for run in runs if run.input_hash}))
    figures = {"speedup": pooled.speedup, "speedup_ci": pooled.interval, "input_hash": hashes or None}
    return worst.model_copy(update=figures | arms)
