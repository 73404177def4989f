"""A benchmark's cases, after `--set`."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from qsabench.arrays import dtype_like
from qsabench.base.errors import InputError, describe
from qsabench.base.privacy import HIDDEN
from qsabench.case.benchmark import SUPPLIED, Benchmark
from qsabench.case.case import Case, Entry, Fastest
from qsabench.result.ids import label, trial_id, wanted_values
from qsabench.result.schema import MOST_TRIALS
from qsabench.result.trial import Trial
from qsabench.worker.job import Job
from qsabench.worker.labels import plain, told_apart, typed, unlabelled
from qsabench.worker.tree import Tree


class TooManyCases(Exception):
    """Raised before a grid that is past the limit takes any memory."""


@dataclass(frozen=True)
class Point:
    """One case. `params` stand in its trials' ids as `shown`; `options` are other arguments that were set."""

    benchmark: Benchmark
    params: dict[str, Any]
    shown: dict[str, Any]
    options: dict[str, Any]

    def as_in(self, tree: Tree) -> "Point":
        """This case with the id that it has in the checkout, where a parameter is a path in `tree`."""
        shown = {
            key: plain(tree.checkout + str(value).removeprefix(tree.own))
            for key, value in self.params.items()
            if isinstance(value, str | Path)
            and str(value).startswith(tree.own)
            and self.shown[key] == plain(value)
            and self.shown[key].startswith(HIDDEN)
        }
        return replace(self, shown=self.shown | shown)

    def blank_trials(self, case: Case) -> list[tuple[Trial, Entry | Fastest]]:
        """Each of the case's trials, with its candidate."""
        entries = list(case.entries())
        own = told_apart([{"": name, **getattr(entry, "params", {})} for name, entry in entries])
        return [
            (self.blank_trial(params.pop(""), params, case.flat_params), entry)
            for params, (_, entry) in zip(own, entries, strict=True)
        ]

    def blank_trial(self, variant: str, own: Mapping[str, Any], flat: Sequence[str] = ()) -> Trial:
        """A trial that is not measured yet. `own` are its candidate's parameters."""
        group, params = self.benchmark.name, self.shown | plain(own)
        return Trial(
            id=trial_id(group, variant, params),
            group=group,
            variant=variant,
            params=params,
            candidate_params=list(plain(own)),
            status="skipped",
            **{key: params[key] for key in flat if key in params and key not in Trial.model_fields},
        )


def all_points(benchmarks: Sequence[Benchmark], backend: str, job: Job) -> tuple[list[Point], set[str]]:
    """The cases of all `benchmarks`, and the keys that `--set` may name."""
    points, keys = list[Point](), {"backend"}
    for benchmark in benchmarks:
        try:
            found = points_of(benchmark.for_tuning() if job.tuning else benchmark, backend, job.params)
            points, keys = points + found[0], keys | found[1]
            if len(points) > MOST_TRIALS:
                raise TooManyCases
        except TooManyCases:
            raise InputError(
                f"{job.target} has more than the limit of {MOST_TRIALS:,} trials. Split it."
            ) from None
        except Exception as error:
            raise InputError(f"{job.target}: the grid of {benchmark.name} raised {describe(error)}") from None
    return points, keys


def points_of(
    benchmark: Benchmark, backend: str, settings: Mapping[str, Any]
) -> tuple[list[Point], set[str]]:
    """The cases, and the keys that this benchmark takes."""
    listed = [axis for axis in benchmark.axes.values() if not isinstance(axis, str | Mapping | type)]
    if math.prod(len(axis) for axis in listed if isinstance(axis, Sized)) > MOST_TRIALS:
        raise TooManyCases
    grid = told_apart(benchmark.points(backend))
    axes = {key for params in grid for key in params}
    arguments = set(benchmark.arguments) - axes - set(SUPPLIED)
    for key, value in settings.items():
        if key in axes:
            grid = _with_axis(grid, key, value)
    options = {key: value for key, value in settings.items() if key in arguments}
    return [Point(benchmark, unlabelled(params), plain(params), options) for params in grid], axes | arguments


def _with_axis(grid: list[dict[str, Any]], key: str, setting: Any) -> list[dict[str, Any]]:
    """Values that the grid has select their cases. Any others take the axis's place."""
    present = {label(plain(params[key])): params[key] for params in grid if key in params}
    example = next(iter(present.values()), None)
    values = wanted_values(setting, plain(example))
    if all(label(value) in present for value in values):
        labels = {label(value) for value in values}
        return [params for params in grid if key not in params or label(plain(params[key])) in labels]
    given = {label(value): typed(key, _like(example, value)) for value in values}
    # Two paths may have one label, which is only their last name.
    values = [each[key] for each in told_apart([{key: present.get(text, given[text])} for text in given])]
    # The cases that differ only in this axis become one.
    others = {repr(plain(params | {key: None})): params for params in grid}.values()
    if sum(len(values) if key in params else 1 for params in others) > MOST_TRIALS:
        raise TooManyCases
    replaced = [params | {key: value} if key in params else params for params in others for value in values]
    return list({repr(plain(params)): params for params in replaced}.values())


def _like(example: Any, value: Any) -> Any:
    if (dtype := dtype_like(example, str(value))) is not None:
        return dtype
    if isinstance(example, Path) and isinstance(value, str):
        return Path(value)
    return tuple(value) if isinstance(example, tuple) and isinstance(value, list) else value
