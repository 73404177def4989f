"""One trial's base against its head, over successive pairs of processes."""

import math
import random
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qsabench.checks.failure import Failed
from qsabench.checks.numerics import Numerics
from qsabench.clocks.wall import WallClock
from qsabench.jobs.gate.requests import CompareOutputs, SaveOutputs, TakeSample, UseTimer, WarmUp
from qsabench.jobs.gate.sides import WorkerPair
from qsabench.result.comparison import ArmChange, Figures, Row, percent_change, unmatched_row
from qsabench.result.trial import Caution, Side, Trial
from qsabench.stats.estimate import Times, block_ratios, in_blocks, trimmed_mean
from qsabench.stats.pairs import Evidence
from qsabench.stats.schedule import Blocks
from qsabench.stats.stalls import find_stalls
from qsabench.trial.sampling import Sampler
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.protocol import Request, Value

BLOCKS_A_PAIR = 8
_FEWEST_BLOCKS = 2
# A row shows its most telling arm. An unchanged control is often inconclusive, which must not hide a
# candidate's gain, unless it may be a slowdown.
_MOST_TELLING_FIRST = ("slower", "in doubt", "faster", "inconclusive", "same")
_STALLS = Caution(
    code="stalls",
    message="The head stalls now and then, which its usual time hides. "
    "Look for recompiling, allocation or locks.",
)

Revision = Literal["base", "head"]
REVISIONS: tuple[Revision, Revision] = ("base", "head")


@dataclass
class Series:
    """One arm's samples on both sides. The trials of a case share the control's."""

    evidence: Evidence
    samples: dict[Revision, list[float]] = field(default_factory=lambda: {"base": [], "head": []})
    last_pair: int = -1

    def blocks(self, revision: Revision) -> Times:
        return in_blocks(self.samples[revision])

    @property
    def stalls(self) -> bool:
        found = find_stalls(self.blocks("base"), self.blocks("head"), self.evidence.estimate.log_speedup)
        return found.state == "confirmed"

    def change(self) -> ArmChange:
        change, interval = percent_change(self.evidence.estimate)
        verdict = self.evidence.verdict
        return ArmChange(
            verdict="inconclusive" if verdict != "slower" and self.stalls else verdict,
            change_pct=change,
            change_ci=interval,
            base_ms=statistics.median(self.samples["base"]),
            head_ms=statistics.median(self.samples["head"]),
            pair_changes_pct=[100 * float(np.expm1(-value)) for value in self.evidence.values],
            confirming_pairs=len(self.evidence.confirming),
        )

    def rank(self, change: ArmChange, strict: bool) -> tuple[int, float]:
        suspect = strict or self.stalls or change.change_pct > self.evidence.threshold
        word = "in doubt" if change.verdict == "inconclusive" and suspect else change.verdict
        return _MOST_TELLING_FIRST.index(word), -abs(change.change_pct)


class _Ended(Exception):
    """The trial cannot be timed, and this is its row; one that runs on neither side has none."""

    def __init__(self, row: Row | None) -> None:
        self.row = row


class GatedTrial:
    def __init__(self, base: Planned, head: Planned, series: dict[Side, Series], allow_missing: bool) -> None:
        self.id = head.trial.id
        self._planned: dict[Revision, Planned] = {"base": base, "head": head}
        self._series, self._allow_missing = series, allow_missing
        self._clients: dict[Revision, WorkerClient] = {}
        self._checked: dict[Revision, Trial] = {}
        self._numerics = Numerics(None)
        self._timer: UseTimer | None = None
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
            trials = {
                name: warm_up(self._clients[name], self._planned[name], not self._timer and name == "head")
                for name in coin.sample(REVISIONS, 2)
            }
            if any(trial.status != "ok" for trial in trials.values()):
                raise self._ending(trials)
            if not self._timer:
                self._checked = trials
                self._compare(str(scratch))
                base, head = trials["base"], trials["head"]
                self._timer = UseTimer(
                    base.clock if base.clock == head.clock else "wall", min(base.repeats, head.repeats)
                )
            tick = max(self._ask(name, self._timer) for name in REVISIONS)
            for side, series in self._series.items():
                if series.last_pair != number and not series.evidence.is_settled:
                    self._sample(side, series, tick, coin)
                    series.last_pair = number
        except _Ended as ended:
            self._ended = ended

    def row(self, strict: bool) -> Row | None:
        if self._ended:
            return self._ended.row
        arms = {side: series.change() for side, series in self._series.items()}
        side = min(arms, key=lambda side: self._series[side].rank(arms[side], strict))
        worst, reason = arms[side], None
        if worst.verdict == "slower":
            reason = f"Its {side} is {worst.change_pct:.1f}% slower, as fresh processes confirmed."
        elif worst.verdict == "inconclusive" and strict:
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
        stalls = any(series.stalls for series in self._series.values())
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
            warnings=self._checked["head"].warnings + ([_STALLS] if stalls else []),
        )

    def _row(self, **fields: Any) -> Row:
        return Row(id=self.id, group=self._planned["head"].trial.group, **fields)

    def _errors(self) -> dict[str, Any]:
        return {
            name: getattr(self._numerics, name) for name in ("max_abs", "relative_rmse", "equal_fraction")
        }

    def _ending(self, trials: dict[Revision, Trial]) -> _Ended:
        return _Ended(unmatched_row(trials["base"], trials["head"], self._allow_missing))

    def _ask(self, name: Revision, request: Request[Value]) -> Value:
        try:
            return self._clients[name].ask(request)
        except Failed as failed:
            self._clients[name].stop()
            raise self._ending(self._checked | {name: failed.failure.ending(self._checked[name])}) from None

    def _compare(self, folder: str) -> None:
        if self._checked["base"].input_hash != self._checked["head"].input_hash:
            reason = "Its inputs differ, so it is not timed. If they should not, seed what generates them."
            raise _Ended(self._row(verdict="changed", reason=reason))
        # The base judges, so that a change cannot loosen the tolerance that it is held to.
        self._ask("head", SaveOutputs(folder))
        try:
            found = self._clients["base"].ask(CompareOutputs(folder))
        except Failed as failed:
            # Counted as the base's own failure, this would pass a head whose outputs nobody has checked.
            reason = f"Its outputs could not be compared. {failed}"
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason)) from None
        self._numerics = max(found.values(), key=lambda each: (bool(each.problem), each.relative_rmse or 0))
        if changed := [side for side in self._series if found[side].problem]:
            reason = f"The outputs of its {' and '.join(changed)} changed: {self._numerics.problem}"
            figures = {"base": Figures(status="ok"), "head": Figures(status="mismatch", **self._errors())}
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason, **figures))

    def _sample(self, side: Side, series: Series, tick: float, coin: random.Random) -> None:
        settings = self._clients["head"].job.settings
        blocks = Blocks(
            REVISIONS, coin if settings.order == "mirrored" else None, settings.blocks or BLOCKS_A_PAIR
        )
        Sampler[Revision](
            blocks,
            lambda order: [self._ask(name, TakeSample(side)) for name in order],
            WallClock(),
            math.inf if settings.blocks else settings.budget,
            _FEWEST_BLOCKS,
        ).run()
        for name in REVISIONS:
            series.samples[name] += blocks.times[name]
        series.evidence.floor = tick / statistics.median(blocks.times["base"])
        series.evidence.add(
            trimmed_mean(block_ratios(*(in_blocks(blocks.times[name]) for name in REVISIONS)))
        )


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
