"""One side of `compare`: a result, or a folder of repeated runs pooled into one."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qsabench.base.errors import InputError
from qsabench.base.privacy import public_path
from qsabench.result.derive import stored_estimate, with_hidden_stalls
from qsabench.result.read import read_result
from qsabench.result.sameness import same_device
from qsabench.result.schema import Result
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Arm, Trial
from qsabench.stats.estimate import mean_estimate


@dataclass(frozen=True)
class Repeat:
    """A trial as one run measured it."""

    seed: int
    trial: Trial


@dataclass(frozen=True)
class Runs:
    """One side's runs. `trials` pools the `repeats` of each trial, and `first` is a run without its trials.

    An arm has no samples, and its `mean_ms` is the time to judge.
    """

    name: str
    first: Result
    complete: bool
    trials: dict[str, Trial]
    repeats: dict[str, list[Repeat]]


def read_runs(path: Path) -> Runs:
    files = [path]
    if path.is_dir():
        files = sorted(
            file for file in path.iterdir() if file.suffix.lower() == ".json" and file.name[0] != "."
        )
        if not files:
            raise InputError(f"{path} has no .json results. Give a result, or a folder of repeated runs.")
    first, complete = None, True
    repeats: dict[str, list[Repeat]] = {}
    for file in files:
        result = read_result(file)
        if not result.timed:
            raise InputError(f"{file} holds no times, since `check` saved it. Compare results of `run`.")
        first = first or result.model_copy(update={"trials": []})
        if difference := _difference(first, result):
            raise InputError(
                f"{files[0]} and {file} differ in their {difference}, so they are not repeats of one run. "
                "Move one of them out of the folder."
            )
        complete &= result.complete
        seed = (result.settings or Settings()).seed
        for trial in result.trials:
            summary = _without_samples(with_hidden_stalls(trial, result.threshold))
            repeats.setdefault(trial.id, []).append(Repeat(seed, summary))
    assert first
    trials = {identifier: _pooled([run.trial for run in runs]) for identifier, runs in repeats.items()}
    return Runs(public_path(str(path)), first, complete, trials, repeats)


def _difference(first: Result, other: Result) -> str | None:
    if not same_device(first.environment, other.environment):
        return "device"
    settings = [result.settings or Settings() for result in (first, other)]
    modes = (name for name in ("cache", "sustain") if len({getattr(each, name) for each in settings}) > 1)
    return next((f"--{name}" for name in modes), None)


def _without_samples(trial: Trial) -> Trial:
    arms = {side: _summary(getattr(trial, side) or Arm()) for side in map(str, SIDES)}
    return trial.model_copy(update={"order": [], **arms})


def _summary(arm: Arm) -> Arm:
    """The arm with the time to judge. A loop pays the mean, but only its proven excess counts."""
    samples, ms = np.array(arm.samples_ms), arm.median_ms
    if ms and len(samples) > 1:
        ms = max(ms, mean_estimate(samples).low)
    return arm.model_copy(update={"mean_ms": ms, "samples_ms": [], "wall_samples_ms": None})


def _pooled(runs: list[Trial]) -> Trial:
    """One trial for all runs, whose interval also covers how much they disagree. Any failure stands."""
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
    pooled = across.at_least(within)
    arms = {side: _pooled_arm([getattr(run, side) for run in runs]) for side in map(str, SIDES)}
    worst = max(runs, key=lambda run: run.relative_rmse or 0)
    # Repeats may differ in --seed. Two folders have the same inputs if they have the same set of them.
    hashes = _joined(run.input_hash for run in runs)
    parts = worst.input_parts if hashes == worst.input_hash else {}
    figures = {
        "speedup": pooled.speedup,
        "speedup_ci": pooled.interval,
        "input_hash": hashes,
        "input_parts": parts,
    }
    return worst.model_copy(update=figures | arms)


def _pooled_arm(arms: list[Arm]) -> Arm:
    return Arm(
        median_ms=statistics.median(arm.median_ms or 0 for arm in arms),
        mean_ms=statistics.median(arm.mean_ms or 0 for arm in arms),
        output_hash=_joined(arm.output_hash for arm in arms),
    )


def _joined(hashes: Iterable[str | None]) -> str | None:
    return " ".join(sorted(set(filter(None, hashes)))) or None
