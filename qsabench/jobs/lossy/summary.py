"""A setting's quality, from its runs on each seed and the floor's."""

import statistics
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from qsabench.lossy.records import Apart, SeedPair
from qsabench.result.quality import FLOOR_MARGIN, ArrayQuality, Quality, SeedQuality, worst_of

Curve = Sequence[float | None]


def summed_up(pairs: Sequence[SeedPair], floors: Sequence[Apart]) -> Quality:
    """`pairs` has one for each seed."""
    runs = [pair.apart for pair in pairs]
    names = dict.fromkeys(name for run in runs for name in run.by_array)
    by_array = {name: _of_array(name, runs, floors) for name in names}
    by_seed = [
        SeedQuality(seed=pair.seed, by_step=_by_step(pair.apart), **pair.apart.result.model_dump())
        for pair in pairs
    ]
    worst = worst_of(by_seed).model_dump()
    worst_seed = {
        name: next(each.seed for each in by_seed if getattr(each, name) == value)
        for name, value in worst.items()
        if value is not None
    }
    shown = worst_seed.get("psnr_db", worst_seed["relative_rmse"])
    times = _times_floor(by_array.values(), runs[0].whole_steps)
    return Quality(
        **worst,
        seeds=len(pairs),
        worst_seed=worst_seed,
        by_step=[each or 0.0 for each in _mean(map(_by_step, runs))],
        floor_by_step=[each or 0.0 for each in _mean(map(_by_step, floors))],
        floor=worst_of([each.result for each in floors]) if floors else None,
        times_floor=times,
        within_floor=times is not None and times <= FLOOR_MARGIN,
        by_seed=by_seed,
        by_array=by_array,
        picture=next(pair.picture for pair in pairs if pair.seed == shown),
    )


def _of_array(name: str, runs: Sequence[Apart], floors: Sequence[Apart]) -> ArrayQuality:
    own, rounded = (
        [each.by_array[name] for each in side if name in each.by_array] for side in (runs, floors)
    )
    return ArrayQuality(
        **worst_of(own).model_dump(),
        by_step=_mean(each.by_step for each in own),
        floor_by_step=_mean(each.by_step for each in rounded),
        data_range=own[0].data_range,
    )


def _by_step(run: Apart) -> list[float]:
    """The error of each step's worst array."""
    steps = zip(*(each.by_step for each in run.by_array.values()), strict=True)
    return [max(error or 0.0 for error in errors) for errors in steps]


def _mean(curves: Iterable[Curve]) -> list[float | None]:
    steps = ([value for value in values if value is not None] for values in zip_longest(*curves))
    return [statistics.fmean(values) if values else None for values in steps]


def _times_floor(arrays: Iterable[ArrayQuality], whole_steps: Sequence[int]) -> float | None:
    """The largest ratio at any step, since a sampler may in the end blow any change up to the same size.

    Integers, such as pixels, move by rare whole steps, so they count only where nothing else has a floor.
    None if there is an error and no floor.
    """
    points = [
        (step in whole_steps, error or 0.0, floor or 0.0)
        for each in arrays
        for step, (error, floor) in enumerate(zip_longest(each.by_step, each.floor_by_step))
    ]
    if not any(error for _, error, _ in points):
        return 0.0
    of_floats = [error / floor for is_whole, error, floor in points if floor and not is_whole]
    if any(of_floats):
        return max(of_floats)
    return max((error / floor for _, error, floor in points if floor and error), default=None)
