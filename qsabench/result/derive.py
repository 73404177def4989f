"""A trial's statistics from its samples: the one path for fresh trials and for files that lack them."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from qsabench.result.trial import Arm, Caution, Trial
from qsabench.result.warnings import ClocksDisagree, Drift, FewBlocks, Stalls
from qsabench.stats.drift import find_drift
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS, Estimate, estimate, in_blocks
from qsabench.stats.verdict import Verdict, effort_to_decide, hides_stalls, judge

_FOR_EVER_S = 1e12
# A call is bound by the host when it takes this many times its GPU time in a queue.
_HOST_BOUND = 1.5


def with_statistics(trial: Trial, threshold: float) -> Trial:
    """`trial` with whatever it lacks filled in. What an `ok` one has stays as it is."""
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


def is_host_bound(queued_ms: float, device_ms: float) -> bool:
    return queued_ms > _HOST_BOUND * device_ms


def deciding_clock(
    device: Estimate, by_device: Verdict | None, queued: Estimate, by_queue: Verdict | None, host_bound: bool
) -> str:
    """The device clock is the sharper, but a loop pays queued time. So that decides wherever it differs.

    Where a side is `host_bound`, a quicker kernel says nothing of the loop, so a gain must show in the queue.
    """
    fits_device = by_queue == "inconclusive" and queued.low <= device.log_speedup <= queued.high
    stands_in = fits_device and not (host_bound and by_device == "faster")
    return "device" if by_queue == by_device or stands_in else "queued"


def with_hidden_stalls(trial: Trial, threshold: float) -> Trial:
    """A trial without an `estimator` has the speedup of the typical block. This counts its stalls too."""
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
    control_times, candidate_times = in_blocks(control.samples_ms), in_blocks(candidate.samples_ms)
    found = estimate(control_times, candidate_times, trial.tick_ms)
    verdict = judge(found, threshold)
    derived: dict[str, Any] = {"speedup": found.speedup, "speedup_ci": found.interval}
    derived["estimator"] = found.estimator
    warnings: list[Caution] = []

    if verdict == "inconclusive" and (effort := effort_to_decide(found, threshold)):
        spent = trial.sampling_seconds or float(control_times.sum() + candidate_times.sum()) / 1e3
        derived["seconds_to_decide"] = min(spent * effort, _FOR_EVER_S)
    if hides_stalls(found, threshold):
        warnings.append(Stalls())
    if trial.blocks < FEWEST_TRUSTED_BLOCKS:
        warnings.append(FewBlocks(least=FEWEST_TRUSTED_BLOCKS))
    if (drift := find_drift(control_times)) is not None:
        warnings.append(Drift(change=drift))
    if control.wall_samples_ms and len(control.wall_samples_ms) == len(candidate.wall_samples_ms or []) > 1:
        wall = estimate(in_blocks(control.wall_samples_ms), in_blocks(candidate.wall_samples_ms or []))
        derived["wall_speedup"] = wall.speedup
        warnings += clocks_disagree({"device": verdict, "wall": judge(wall, threshold)}, "device")
    return derived | {"verdict": verdict, "warnings": warnings}


def clocks_disagree(verdicts: Mapping[str, Verdict | None], deciding: str) -> list[Caution]:
    """A warning if the device clock and a loop's, or else wall time, have opposed verdicts."""
    host = "queued" if "queued" in verdicts else "wall"
    by_device, by_host = verdicts.get("device"), verdicts.get(host)
    if not by_device or not by_host or by_device == by_host or "inconclusive" in (by_device, by_host):
        return []
    return [ClocksDisagree(by_device=by_device, host=host, by_host=by_host, deciding=deciding)]
