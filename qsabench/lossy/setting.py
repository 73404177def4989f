"""One patch with its keywords, on one kind of work: both sides, made afresh for every run."""

import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from qsabench.case.case import Case
from qsabench.case.tolerance import Tolerance
from qsabench.checks.failure import Failed, users_code
from qsabench.lossy.distance import apart
from qsabench.lossy.pictures import picture_of
from qsabench.lossy.records import SeedPair
from qsabench.lossy.trajectory import Trajectory, run_once
from qsabench.lossy.work import Work
from qsabench.models.edits import forget_own_modules
from qsabench.models.load import LanguageModel
from qsabench.models.request import ModelRequest
from qsabench.models.rounding import disturbing, unlimited
from qsabench.models.variant import Patch, Variant, patched, stock
from qsabench.result.trial import Side, Trial


@dataclass(frozen=True, kw_only=True)
class LossyCase(Case):
    """A case of the `model` suite whose quality can be measured. Its `tolerance` may stand in for none."""

    asked: ModelRequest
    work: Work
    imported: set[str] = field(default_factory=set)

    def setting(self, trial: Trial) -> "Setting":
        keywords = next(
            (getattr(entry, "params", {}) for name, entry in self.entries() if _is(trial, name, entry)), {}
        )
        patch = self.asked.patches.get(trial.variant, lambda model: None)
        return Setting(self.asked, self.work, partial(patch, **keywords), self.imported)


def _is(trial: Trial, name: str, entry: object) -> bool:
    return name == trial.variant and getattr(entry, "params", {}).items() <= trial.params.items()


@dataclass(frozen=True)
class Setting:
    """A new model for each run drops whatever the last one kept, such as a step cache."""

    asked: ModelRequest
    work: Work
    patch: Patch
    imported: set[str] = field(default_factory=set)
    _warm: set[Side] = field(default_factory=set)

    @property
    def has_logits(self) -> bool:
        return isinstance(self.asked.loaded, LanguageModel)

    def control(self) -> Variant:
        with users_code("model"):
            stock(self.asked.loaded)
            return Variant(self.asked.loaded.twin())

    def candidate(self, patch: Patch | None = None) -> Variant:
        """The modules that the last patch imported are imported anew, since it may keep its state there."""
        forget_own_modules(self.imported)
        before = set(sys.modules)
        try:
            with users_code("patch"):
                return patched(self.asked.loaded, patch or self.patch)
        finally:
            self.imported.update(sys.modules.keys() - before)

    def pair(self, seed: int, order: list[Side], with_floor: bool) -> SeedPair:
        """The run for the floor comes first, where it also warms the sampler up."""
        rounded = None
        if with_floor:
            # A fault of the model's shows again in the control's own run.
            with suppress(Failed):
                rounded = run_once(self.work, self.control().watched(disturbing()), seed, "control")
        runs = {side: self._run(side, seed) for side in order}
        control, candidate, floor = runs["control"], runs["candidate"], None
        found, numerics = apart(control, candidate, seed, self.limits)
        if rounded:
            # A sampler that chooses its own steps may take others under rounding, and then has no floor.
            with suppress(Failed):
                floor, _ = apart(control, rounded, seed, unlimited(self.has_logits))
        picture = None if self.has_logits else picture_of(control.steps[-1], candidate.steps[-1], seed)
        costs = {side: run.cost for side, run in runs.items()}
        return SeedPair(seed, costs, found, numerics, picture, floor)

    @property
    def limits(self) -> Tolerance:
        return self.asked.tolerance or unlimited(self.has_logits)

    def _run(self, side: Side, seed: int) -> Trajectory:
        make = self.control if side == "control" else self.candidate
        if side not in self._warm:
            self._warm.add(side)
            self.work.warm_up(make)
        return run_once(self.work, make(), seed, "control" if side == "control" else "patched model")
