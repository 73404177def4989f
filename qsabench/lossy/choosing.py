"""The fewest modules to leave stock, worst first, for a patch to meet a tolerance on any seed."""

import math
import statistics
from collections.abc import Generator, Sequence
from functools import cache

from qsabench.case.tolerance import Tolerance
from qsabench.checks.numerics import Numerics
from qsabench.lossy.distance import judged_result
from qsabench.lossy.records import SearchStep
from qsabench.lossy.setting import Setting
from qsabench.lossy.sparing import patch_except
from qsabench.lossy.trajectory import Trajectory, run_once
from qsabench.stats.estimate import t_quantile

# The share of other seeds that should meet the tolerance too, going by the spread of those that were tried.
_OTHER_SEEDS = 0.999
# Fewer seeds say too little of that spread.
_FEWEST_SEEDS = 6
_UPPER_LIMITS = ("max_abs", "relative_rmse", "kl", "worst_kl")


def modules_to_spare(
    setting: Setting, ranked: Sequence[str], first_seed: int, count: int
) -> Generator[SearchStep, None, list[str] | None]:
    """None if no number of them is enough. It searches by halves on one seed, and then goes on with all."""
    seeds, tolerance = range(first_seed, first_seed + max(2 * count, _FEWEST_SEEDS)), setting.limits
    expected, runs = len(ranked).bit_length() + len(seeds), 0

    @cache
    def control(seed: int) -> Trajectory:
        whole = run_once(setting.work, setting.control(), seed, "control")
        return Trajectory([], whole.result, whole.cost)

    @cache
    def judged(spared: int, seed: int) -> Numerics:
        variant = setting.candidate(lambda model: patch_except(model, setting.patch, ranked[:spared]))
        return judged_result(control(seed), run_once(setting.work, variant, seed, "patched model"), tolerance)

    def is_enough(spared: int, tried: Sequence[int]) -> Generator[SearchStep, None, bool]:
        nonlocal runs
        for seed in tried:
            yield SearchStep(f"sparing {spared} modules", runs, max(expected, runs + 1))
            runs += 1
            if judged(spared, seed).problem:
                return False
        return _has_room([judged(spared, seed) for seed in tried], tolerance)

    def fewest(low: int, high: int, tried: Sequence[int]) -> Generator[SearchStep, None, int]:
        while low < high:
            middle = (low + high) // 2
            if (yield from is_enough(middle, tried)):
                high = middle
            else:
                low = middle + 1
        return high

    low = high = yield from fewest(0, len(ranked), seeds[:1])
    # The other seeds mostly need few more, so the steps start small.
    stride = 1
    while not (yield from is_enough(high, seeds)):
        if high == len(ranked):
            return None
        low, high, stride = high + 1, min(high + stride, len(ranked)), 2 * stride
    return list(ranked[: (yield from fewest(low, high, seeds))])


def _has_room(found: Sequence[Numerics], tolerance: Tolerance) -> bool:
    """Whether each limit is above the bound that Student's t predicts for one more seed."""
    if len(found) < 2:
        return True
    reach = t_quantile(len(found) - 1, _OTHER_SEEDS) * math.sqrt(1 + 1 / len(found))
    for name, limit in tolerance.limits().items():
        if name in _UPPER_LIMITS or name == "top1":
            values = [getattr(each, name) or 0.0 for each in found]
            mean, room = statistics.fmean(values), reach * statistics.stdev(values)
            if mean - room < limit if name == "top1" else mean + room > limit:
                return False
    return True
