"""The search of one trial through other sizes and seeds, and the shrinking of what it finds."""

import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from qsabench.checks.allowance import Allowance
from qsabench.checks.variations import GIVEN
from qsabench.jobs.check.growth import fits
from qsabench.jobs.check.requests import Build, CheckedBuild, ControlWork
from qsabench.jobs.check.sizes import LARGER, Sizes, changed, nearby, sizes_in, smaller

# Checks a build for some seconds, unless the control has the same work there as the `ControlWork` says.
Ask = Callable[[Build, ControlWork, float], CheckedBuild]

# Seeded rounds for each size that matters, and for the seed itself. After that, more find little.
_ROUNDS = 8
# With few outputs, all may cancel by chance, and their rounding then looks large. A real fault recurs.
_FEW_OUTPUTS = 64
_RECURRENCES = 3


class Search:
    """`params` are those that hold sizes. `checked` collects every build that was tried."""

    def __init__(
        self,
        ask: Ask,
        given: CheckedBuild,
        params: dict[str, Any],
        budget: float,
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ask, self._given, self._params, self._budget, self._now = ask, given, params, budget, now
        self._sizes, self._seed, self._time = sizes_in(params), given.build.seed, Allowance(budget, now)
        # For each size that matters to the control, the values at which the sides agreed.
        self._usable: dict[str, list[int]] = {}
        self.checked: list[CheckedBuild] = []

    def failure(self) -> CheckedBuild | None:
        """The plainest build on which the candidate fails, if one is found within the budget."""
        found = self._given if self._given.finding == "differs" else self._first_failure()
        if found is None or found.finding != "differs":
            return found
        self._time = Allowance(self._budget, self._now)
        return self._shrunk(found)

    @property
    def _is_over(self) -> bool:
        return not self._time.has_room(self._given.work.seconds)

    def _first_failure(self) -> CheckedBuild | None:
        for step in (self._one_at_a_time(), self._ever_larger(), self._in_combinations()):
            for each in step:
                if each.finding in ("differs", "broken"):
                    return each
                if self._is_over:
                    return None
        return None

    def _one_at_a_time(self) -> Iterator[CheckedBuild]:
        """Every size gets its most telling value before any gets its second."""
        turns = ([(name, value) for value in nearby(size)] for name, size in self._sizes.items())
        for name, value in (pair for turn in zip_longest(*turns) for pair in turn if pair):
            if self._fits({name: value}):
                each = self._check({name: value}, self._seed, 0)
                if each.finding == "agrees":
                    self._usable.setdefault(name, []).append(value)
                yield each
        # Many faults need an edge value or a gradient too, and a tile that is part full or one tile more.
        ragged = {name: usable[0] for name, usable in self._usable.items()}
        beyond = {
            name: next((each for each in usable if each > self._sizes[name]), self._sizes[name])
            for name, usable in self._usable.items()
        }
        for sizes in (ragged, beyond):
            if sizes and self._fits(sizes):
                yield self._check(sizes, self._seed, self._time.left)

    def _ever_larger(self) -> Iterator[CheckedBuild]:
        for step in LARGER:
            for name, usable in self._usable.items():
                # A size that takes only round values gets round ones.
                value = step if any(each % 2 for each in usable if each > 1) else 2 * (step - 1)
                if value > self._sizes[name] and self._fits({name: value}):
                    yield self._check({name: value}, self._seed, 0)

    def _in_combinations(self) -> Iterator[CheckedBuild]:
        draws = random.Random(self._seed)
        for _ in range(_ROUNDS * (len(self._usable) + 1)):
            sizes = {}
            for name, usable in self._usable.items():
                size = self._sizes[name]
                sizes[name] = draws.choice(
                    [size, *draws.choices(usable, k=2), draws.randint(1, 2 * size + 1)]
                )
            if self._fits(sizes):
                yield self._check(sizes, draws.randrange(1, 1000), self._time.left)

    def _fits(self, sizes: Sizes) -> bool:
        builds = [(self._sizes_of(each), each) for each in (self._given, *self.checked)]
        return fits(sizes, builds, self._time.left)

    def _check(
        self, sizes: Sizes, seed: int, seconds: float, beside: ControlWork | None = None
    ) -> CheckedBuild:
        """A parameter that the control ignores, such as a tile or a number of bits, is the candidate's own.

        Another value of it would be another candidate, so the worker checks no such build.
        """
        build, beside = Build(changed(self._params, sizes), seed), beside or self._given.work
        with self._time.step(seconds):
            each = self._ask(build, beside, seconds)
            if each.finding == "differs" and not self._recurs(each, beside, seconds):
                each = replace(each, finding="unusable")
        self.checked.append(each)
        return each

    def _recurs(self, found: CheckedBuild, beside: ControlWork, seconds: float) -> bool:
        if found.work.fewest_outputs >= _FEW_OUTPUTS:
            return True
        seeds = ((found.build.seed + offset) % 2**32 for offset in range(1, _RECURRENCES + 1))
        others = (self._ask(replace(found.build, seed=seed), beside, seconds) for seed in seeds)
        return all(
            each.finding == "differs" and _input_of(each) in (GIVEN.name, _input_of(found)) for each in others
        )

    def _shrunk(self, found: CheckedBuild) -> CheckedBuild:
        if found.build.seed != self._seed:
            found = self._instead(found, {}, self._seed) or found
        # First the sizes that brought the fault out, while the others still give it many chances to show.
        sizes = self._sizes_of(found)
        names = sorted(sizes, key=lambda name: sizes[name] == self._sizes[name])
        while True:
            before = found
            for name in names:
                found = self._with_least(found, name)
            if found is before:
                return found

    def _with_least(self, found: CheckedBuild, name: str) -> CheckedBuild:
        """`found` with the least value of one size that still fails. Failing is not monotonic in a size."""
        passing = 0
        for value in smaller(self._sizes_of(found)[name]):
            if less := self._instead(found, {name: value}, found.build.seed):
                found = less
                break
            passing = value
        while (middle := (passing + self._sizes_of(found)[name]) // 2) > passing:
            if less := self._instead(found, {name: middle}, found.build.seed):
                found = less
            else:
                passing = middle
        return found

    def _instead(self, found: CheckedBuild, sizes: Sizes, seed: int) -> CheckedBuild | None:
        """`found` with some other sizes, if it fails there too. The given values are never given up."""
        if self._is_over:
            return None
        is_on_given = _input_of(found) == GIVEN.name
        each = self._check(
            self._sizes_of(found) | sizes, seed, 0 if is_on_given else self._time.left, found.work
        )
        is_as_plain = not is_on_given or _input_of(each) == GIVEN.name
        return each if each.finding == "differs" and is_as_plain else None

    def _sizes_of(self, checked: CheckedBuild) -> Sizes:
        return sizes_in(self._params | checked.build.params)


def _input_of(found: CheckedBuild) -> str:
    return found.trial.counterexample.input if found.trial.counterexample else GIVEN.name
