"""A trial's statistics from its samples: the one path for fresh trials and for files that lack them."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from qsabench.result.deciding import clocks_disagree
from qsabench.result.trial import Arm, Caution, Trial
from qsabench.result.warnings import Drift, FewBlocks, Stalls
from qsabench.stats.drift import find_drift
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, Estimate, estimate, in_blocks, is_plain
from qsabench.stats.verdict import Verdict, effort_to_decide, hides_stalls, judge

_FOR_EVER_S = 1e12


@dataclass(frozen=True)
class Judged:
    """What two sides' samples show."""

    estimate: Estimate
    verdict: Verdict
    seconds_to_decide: float | None
    warnings: list[Caution]

    def stored(self) -> dict[str, Any]:
        """The fields of a trial that hold all but the warnings."""
        return {
            "verdict": self.verdict,
            "speedup": self.estimate.speedup,
            "speedup_ci": self.estimate.interval,
            "estimator": self.estimate.estimator,
            "seconds_to_decide": self.seconds_to_decide,
        }


def judged(
    control_ms: list[float],
    candidate_ms: list[float],
    tick_ms: float,
    seconds: float | None,
    threshold: float,
) -> Judged:
    """The verdict on samples that took `seconds`, if that is known."""
    control, candidate = in_blocks(control_ms), in_blocks(candidate_ms)
    found = estimate(control, candidate, tick_ms)
    verdict, to_decide, warnings = judge(found, threshold), None, list[Caution]()
    if verdict == "inconclusive" and (effort := effort_to_decide(found, threshold)):
        to_decide = min((seconds or float(control.sum() + candidate.sum()) / 1e3) * effort, _FOR_EVER_S)
    if hides_stalls(found, threshold):
        warnings.append(Stalls())
    if len(control) < FEWEST_TRUSTED_BLOCKS and not is_plain(control, candidate):
        warnings.append(FewBlocks(least=FEWEST_TRUSTED_BLOCKS))
    if (drift := find_drift(control)) is not None:
        warnings.append(Drift(change=drift))
    return Judged(found, verdict, to_decide, warnings)


def with_statistics(trial: Trial, threshold: float) -> Trial:
    """A stored `trial` with whatever it lacks filled in. What an `ok` one has stays as it is."""
    if trial.status != "ok" or trial.control is None or trial.candidate is None:
        # Whatever a file says, a wrong answer is never shown as faster.
        return trial.model_copy(update=dict.fromkeys(("verdict", "speedup", "speedup_ci")))
    control, candidate = _summarised(trial.control), _summarised(trial.candidate)
    assert control.median_ms and candidate.median_ms
    derived: dict[str, Any] = {"reduction_pct": 100 * (1 - candidate.median_ms / control.median_ms)}
    if trial.verdict is None or trial.speedup is None or trial.speedup_ci is None:
        if trial.blocks:
            derived |= _from_blocks(trial, control, candidate, threshold)
        else:
            derived |= {"speedup": control.median_ms / candidate.median_ms, "verdict": "inconclusive"}
    codes = {warning.code for warning in trial.warnings}
    warnings = trial.warnings + [new for new in derived.pop("warnings", []) if new.code not in codes]
    missing = {name: value for name, value in derived.items() if getattr(trial, name) is None}
    return trial.model_copy(
        update={"control": control, "candidate": candidate, "warnings": warnings, **missing}
    )


def stored_estimate(trial: Trial) -> Estimate | None:
    """The speedup and interval that a trial reports, on the log scale."""
    if trial.status != "ok" or trial.speedup is None:
        return None
    low, high = map(math.log, trial.speedup_ci) if trial.speedup_ci else (-math.inf, math.inf)
    return Estimate(math.log(trial.speedup), low, high, trial.blocks)


def with_hidden_stalls(trial: Trial, threshold: float) -> Trial:
    """`trial` with its stalls counted. One without an `estimator` has the speedup of the typical block."""
    if trial.estimator or not (trial.status == "ok" and trial.control and trial.candidate and trial.blocks):
        return trial
    found = estimate(
        in_blocks(trial.control.samples_ms), in_blocks(trial.candidate.samples_ms), trial.tick_ms
    )
    paid = {"speedup": found.speedup, "speedup_ci": found.interval}
    return trial.model_copy(update=paid) if hides_stalls(found, threshold) else trial


def _summarised(arm: Arm) -> Arm:
    missing = {}
    for name, summary, samples in (
        ("median_ms", statistics.median, arm.samples_ms),
        ("mean_ms", statistics.fmean, arm.samples_ms),
        ("min_ms", min, arm.samples_ms),
        ("max_ms", max, arm.samples_ms),
        ("wall_median_ms", statistics.median, arm.wall_samples_ms),
    ):
        if samples and getattr(arm, name) is None:
            missing[name] = summary(samples)
    return arm.model_copy(update=missing) if missing else arm


def _from_blocks(trial: Trial, control: Arm, candidate: Arm, threshold: float) -> dict[str, Any]:
    found = judged(control.samples_ms, candidate.samples_ms, trial.tick_ms, trial.sampling_seconds, threshold)
    derived = found.stored() | {"warnings": found.warnings}
    if control.wall_samples_ms and len(control.wall_samples_ms) == len(candidate.wall_samples_ms or []) > 1:
        wall = estimate(in_blocks(control.wall_samples_ms), in_blocks(candidate.wall_samples_ms or []))
        disagreement = clocks_disagree({"device": found.verdict, "wall": judge(wall, threshold)}, "device")
        return derived | {"wall_speedup": wall.speedup, "warnings": found.warnings + disagreement}
    return derived
