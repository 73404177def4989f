"""A trial's record from its pairs of runs: whether they repeat, whether they pass, and their times."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qsabench.checks.failure import Failure
from qsabench.clocks.wall import WallClock
from qsabench.lossy.records import SeedPair
from qsabench.result.derive import judged
from qsabench.result.quality import FLOOR_MARGIN, Quality
from qsabench.result.trial import SIDES, Arm, Caution, Side, Trial
from qsabench.result.warnings import FewBlocks, SeedsAlike, Unrepeatable

# No device's own unsteadiness is taken to move a result by more than this.
_MOST_DRIFT = 2**-3
_OTHER_CONTROL = (
    "The control gave another result on the same seed, by {:.2g} of its size. Either the sampler draws noise "
    "that no seed reaches, as from `default_rng()`, or the patch changes something that both models share."
)
_KEPT_STATE = (
    "The patched model gave another result on the same seed, by {:.2g} of its size, so it draws unseeded "
    "noise or keeps state from one loop to the next. "
    "Keep state on the model, in a closure or in the patch's own file."
)


def failure_of(pairs: Sequence[SeedPair], quality: Quality, must_be_within: bool) -> Failure | None:
    room = FLOOR_MARGIN * (quality.floor.relative_rmse if quality.floor else 0.0)
    if (drift := _drift(pairs, "control")) > min(room, _MOST_DRIFT):
        return Failure("invalid", _OTHER_CONTROL.format(drift))
    # Rounding to few bits magnifies a device's unsteadiness.
    if (drift := _drift(pairs, "candidate")) > max(room, quality.relative_rmse / 2 if _drift(pairs) else 0):
        return Failure("invalid", _KEPT_STATE.format(drift))
    if failing := [pair for pair in pairs if pair.numerics.problem]:
        worst = max(failing, key=lambda pair: pair.apart.result.relative_rmse)
        message = f"With seed {worst.seed}, the {worst.numerics.problem}"
        return Failure("mismatch", message, numerics=worst.numerics)
    if must_be_within and not quality.within_floor:
        return Failure(
            "mismatch",
            f"Its error is {quality.against_floor}, which is what rounding alone does to this loop. If the "
            "patch is meant to lose precision, add --lossy.",
        )
    return None


def with_errors(trial: Trial, pairs: Sequence[SeedPair], quality: Quality) -> Trial:
    """The trial's own figures become those of its worst seed."""
    worst = max(pairs, key=lambda pair: (pair.numerics.kl or 0, pair.numerics.relative_rmse or 0))
    figures, warnings = replace(worst.numerics, top1=quality.top1).stored(), list[Caution]()
    if quality.seeds > 1 and all(
        pair.costs["control"].sketch == pairs[0].costs["control"].sketch for pair in pairs
    ):
        warnings.append(SeedsAlike())
    if 0 < (drift := _drift(pairs)) <= _MOST_DRIFT:
        warnings.append(Unrepeatable(change=drift))
    return trial.model_copy(update=figures).warned(warnings)


def with_times(trial: Trial, pairs: Sequence[SeedPair], threshold: float) -> Trial:
    """Each run is a sample."""
    times = {side: [pair.costs[side].ms for pair in pairs] for side in SIDES}
    arms, tick = {side: _arm(pairs, side) for side in SIDES}, WallClock().tick_ms
    seconds = sum(map(sum, times.values())) / 1e3
    found = judged(times["control"], times["candidate"], tick, seconds, threshold)
    control_ms, candidate_ms = (statistics.median(times[side]) for side in SIDES)
    fields = {
        **found.stored(),
        "wall_speedup": found.estimate.speedup,
        "reduction_pct": 100 * (1 - candidate_ms / control_ms),
        "tick_ms": tick,
        "sampling_seconds": seconds,
        "order": [side for pair in pairs for side in pair.costs],
    }
    # A whole loop holds its rare stalls, and few blocks are the design. The interval shows what they cost.
    warnings = [each for each in found.warnings if not isinstance(each, FewBlocks)]
    return trial.model_copy(update=fields | arms).warned(warnings)


def _arm(pairs: Sequence[SeedPair], side: Side) -> Arm:
    costs = [pair.costs[side] for pair in pairs]
    return Arm.of(
        [each.ms for each in costs],
        peak_memory_bytes=max(each.peak_memory_bytes for each in costs),
        weight_bytes=costs[0].weight_bytes,
        repeats=1,
    )


def _drift(pairs: Sequence[SeedPair], side: Side = "control") -> float:
    """The most that a side's result differs between two runs on one seed, as a share of its size."""
    first, drifts = dict[int, list[float]](), [0.0]
    for pair in pairs:
        now = pair.costs[side].sketch
        if (then := first.setdefault(pair.seed, now)) != now:
            gap = np.linalg.norm(np.subtract(now, then)) if len(now) == len(then) else np.inf
            drifts.append(float(gap / max(np.linalg.norm(then), np.linalg.norm(now))))
    return max(drifts)
