"""One trial's base against its head, over successive pairs of processes."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from qsabench.checks.failure import Failed
from qsabench.checks.numerics import Numerics
from qsabench.clocks.wall import Reading, WallClock
from qsabench.jobs.gate.requests import (
    CompareOutputs,
    SaveOutputs,
    TakeSample,
    UsesSeveralCores,
    UseTimer,
    WarmUp,
)
from qsabench.jobs.gate.sides import WorkerPair
from qsabench.machine.one_core import shared_core
from qsabench.result.comparison import (
    ArmChange,
    Figures,
    Row,
    Waivers,
    changed_inputs,
    have_same_inputs,
    percent_change,
    unmatched_row,
)
from qsabench.result.derive import STALLS
from qsabench.result.trial import Side, Trial
from qsabench.stats.estimate import in_blocks
from qsabench.stats.pairs import Evidence
from qsabench.stats.schedule import Blocks
from qsabench.stats.verdict import hides_stalls
from qsabench.trial.sampling import Sampler
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.protocol import Request, Value

# A pair takes this many blocks of an arm, or as many as fit in this time: starting it took far longer.
_BLOCKS_A_PAIR, _SECONDS_A_PAIR, _MOST_BLOCKS_A_PAIR = 8, 0.15, 64
# A row shows its most telling arm. An unchanged control is often inconclusive, which must not hide a
# candidate's gain, unless it may be a slowdown.
_MOST_TELLING_FIRST = ("slower", "in doubt", "faster", "inconclusive", "same")

Revision = Literal["base", "head"]
REVISIONS: tuple[Revision, Revision] = ("base", "head")


@dataclass
class Series:
    """One arm's samples on both sides. The trials of a case share the control's."""

    evidence: Evidence
    samples: dict[Revision, list[float]] = field(default_factory=lambda: {"base": [], "head": []})
    last_pair: int = -1

    def change(self) -> ArmChange:
        found = self.evidence.estimate
        change, interval = percent_change(found)
        return ArmChange(
            verdict=self.evidence.verdict,
            change_pct=change,
            change_ci=interval,
            base_ms=statistics.median(self.samples["base"]),
            head_ms=statistics.median(self.samples["head"]),
            pair_changes_pct=[100 * math.expm1(-value) for value in self.evidence.values],
            estimator=found.estimator,
        )

    def rank(self, change: ArmChange) -> tuple[int, float]:
        suspect = self.evidence.strict or self.evidence.may_be_slower
        word = "in doubt" if change.verdict == "inconclusive" and suspect else change.verdict
        return _MOST_TELLING_FIRST.index(word), -abs(change.change_pct)


class _Ended(Exception):
    """The trial cannot be timed, and this is its row; one that runs on neither side has none.

    Where only the base failed, the trial is worth a `retry`.
    """

    def __init__(self, row: Row | None, retry: bool = False) -> None:
        self.row, self.retry = row, retry


class GatedTrial:
    def __init__(self, base: Planned, head: Planned, series: dict[Side, Series], waivers: Waivers) -> None:
        self.id = head.trial.id
        self._planned: dict[Revision, Planned] = {"base": base, "head": head}
        self._series, self._waivers = series, waivers
        self._clients: dict[Revision, WorkerClient] = {}
        self._checked: dict[Revision, Trial] = {}
        self._numerics = Numerics(None)
        self._timer: UseTimer | None = None
        self._retried = False
        self._ended: _Ended | None = None

    @property
    def is_settled(self) -> bool:
        if self._ended or not self._timer:
            return self._ended is not None
        evidence = [series.evidence for series in self._series.values()]
        return all(each.is_settled for each in evidence) or any(each.verdict == "slower" for each in evidence)

    def sample_in(self, pair: WorkerPair, number: int, scratch: Path, coin: random.Random) -> None:
        """Take this trial's samples in pair `number`. The first pair also compares inputs and outputs."""
        self._clients = {"base": pair.base, "head": pair.head}
        try:
            self._sample_arms(number, str(scratch), coin)
        except _Ended as ended:
            if ended.retry and not self._retried:
                self._retried = True
                self.sample_in(pair, number, scratch, coin)
            else:
                self._ended = ended

    def row(self) -> Row | None:
        if self._ended:
            return self._ended.row
        arms = {side: series.change() for side, series in self._series.items()}
        side = min(arms, key=lambda side: self._series[side].rank(arms[side]))
        worst, reason = arms[side], None
        if worst.verdict == "slower":
            pairs = len(worst.pair_changes_pct)
            reason = f"Its {side} is {worst.change_pct:.1f}% slower, over {pairs} pairs of processes."
        elif worst.verdict == "inconclusive" and self._waivers.strict:
            reason = "It is inconclusive, which --strict does not pass. Raise --pairs or --threshold."
        base, head = (
            Figures(
                status="ok",
                clock=self._timer and self._timer.clock,
                **{f"{name}_ms": getattr(arm, f"{revision}_ms") for name, arm in arms.items()},
                **(self._errors() if revision == "head" else {}),
            )
            for revision in REVISIONS
        )
        stalls = any(
            hides_stalls(series.evidence.estimate, series.evidence.threshold)
            for series in self._series.values()
        )
        return self._row(
            verdict=worst.verdict,
            fails=reason is not None,
            reason=reason,
            change_pct=worst.change_pct,
            change_ci=worst.change_ci,
            absolute_change_pct=worst.change_pct,
            base=base,
            head=head,
            arm=side,
            arms=arms,
            warnings=self._checked["head"].warnings + ([STALLS] if stalls else []),
        )

    def _sample_arms(self, number: int, folder: str, coin: random.Random) -> None:
        trials = {
            name: warm_up(self._clients[name], self._planned[name], guard=not self._timer and name == "head")
            for name in coin.sample(REVISIONS, 2)
        }
        base, head = trials["base"], trials["head"]
        if not base.status == head.status == "ok":
            raise self._ending(trials)
        if not self._timer:
            self._checked = trials
            self._compare(folder)
            self._timer = UseTimer(
                base.clock if base.clock == head.clock else "wall", min(base.repeats, head.repeats)
            )
        # Cores differ in speed from moment to moment, so the sides share one, unless that would hide threads.
        threaded = any(self._ask(name, UsesSeveralCores()) for name in REVISIONS)
        timer = replace(self._timer, core=None if threaded else shared_core())
        tick = max(self._ask(name, timer) for name in REVISIONS)
        for side, series in self._series.items():
            if series.last_pair != number and not series.evidence.is_settled:
                self._sample(side, series, tick, coin)
                series.last_pair = number

    def _row(self, **fields: Any) -> Row:
        return Row(id=self.id, group=self._planned["head"].trial.group, **fields)

    def _errors(self) -> dict[str, Any]:
        return {
            name: getattr(self._numerics, name) for name in ("max_abs", "relative_rmse", "equal_fraction")
        }

    def _ending(self, trials: dict[Revision, Trial]) -> _Ended:
        row = unmatched_row(trials["base"], trials["head"], self._waivers)
        return _Ended(row, retry=row is not None and row.verdict == "unchecked")

    def _ask(self, name: Revision, request: Request[Value]) -> Value:
        try:
            return self._clients[name].ask(request)
        except Failed as failed:
            self._clients[name].stop()
            raise self._ending(self._checked | {name: failed.failure.ending(self._checked[name])}) from None

    def _compare(self, folder: str) -> None:
        if not have_same_inputs(self._checked["base"], self._checked["head"]):
            raise _Ended(self._row(**changed_inputs(self._waivers)))
        # The base judges, so that a change cannot loosen the tolerance that it is held to.
        self._ask("head", SaveOutputs(folder))
        try:
            found = self._clients["base"].ask(CompareOutputs(folder))
        except Failed as failed:
            # Counted as the base's own failure, this would pass a head whose outputs nobody has checked.
            reason = f"Its outputs could not be compared. {failed}"
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason), retry=True) from None
        self._numerics = max(found.values(), key=lambda each: (bool(each.problem), each.relative_rmse or 0))
        if changed := [side for side in self._series if found[side].problem]:
            reason = f"The outputs of its {' and '.join(changed)} changed: {self._numerics.problem}"
            figures = {"base": Figures(status="ok"), "head": Figures(status="mismatch", **self._errors())}
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason, **figures))

    def _sample(self, side: Side, series: Series, tick: float, coin: random.Random) -> None:
        settings = self._clients["head"].job.settings
        mirror = coin if settings.order == "mirrored" else None

        def take(order: Sequence[Revision]) -> list[Reading]:
            return [self._ask(name, TakeSample(side, lead_in=coin.randint(1, 2))) for name in order]

        blocks = Blocks(REVISIONS, mirror, settings.blocks or _MOST_BLOCKS_A_PAIR)
        sampler = Sampler(blocks, take, WallClock(), math.inf if settings.blocks else settings.budget)
        while not sampler.is_done:
            sampler.run(pause_after=0)
            if not settings.blocks and blocks.rounds >= _BLOCKS_A_PAIR and sampler.seconds > _SECONDS_A_PAIR:
                break
        for name in REVISIONS:
            series.samples[name] += blocks.times[name]
        series.evidence.floor = tick / statistics.median(blocks.times["base"])
        series.evidence.add(in_blocks(blocks.times["base"]), in_blocks(blocks.times["head"]))


def warm_up(client: WorkerClient, planned: Planned, guard: bool) -> Trial:
    """Have a worker check and warm a trial. One that fails there may have spoiled the worker."""
    if planned.trial.error:
        return planned.trial
    try:
        client.settle_control(planned.case)
        trial = client.ask(WarmUp(planned.case, planned.trial, guard))
    except Failed as failed:
        trial = failed.failure.ending(planned.trial)
    if trial.failed:
        client.stop()
    return trial
