"""One trial's base against its head, over successive pairs of processes."""

import random
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from qsabench.gate.sides import Pair
from qsabench.result.comparison import ArmChange, Figures, Row, percent_change, unmatched_row
from qsabench.result.trial import Caution, Side, Trial
from qsabench.runner.bench import Bench, Planned, TracerCrashed
from qsabench.runner.messages import Readied
from qsabench.runner.process import WorkerDied
from qsabench.stats.estimate import Times, block_ratios, in_blocks, trimmed_mean
from qsabench.stats.pairs import Evidence
from qsabench.stats.schedule import block_order
from qsabench.stats.stalls import find_stalls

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


class Contest:
    def __init__(self, base: Planned, head: Planned, series: dict[Side, Series], allow_missing: bool) -> None:
        self.id = head.trial.id
        self._planned: dict[Revision, Planned] = {"base": base, "head": head}
        self._series, self._allow_missing = series, allow_missing
        self._checked: dict[Revision, Trial] = {}
        self._errors: dict[str, Any] = {}
        self._timer: dict[str, Any] = {}
        self._ended: _Ended | None = None

    @property
    def is_settled(self) -> bool:
        if self._ended or not self._timer:
            return self._ended is not None
        evidence = [series.evidence for series in self._series.values()]
        return all(each.is_settled for each in evidence) or any(each.verdict == "slower" for each in evidence)

    def play(self, pair: Pair, number: int, scratch: Path, coin: random.Random) -> None:
        """Take this trial's turn in pair `number`. The first turn also compares inputs and outputs."""
        benches: dict[Revision, Bench] = {"base": pair.base, "head": pair.head}
        try:
            readied = {name: self._ready(benches[name], name) for name in coin.sample(REVISIONS, 2)}
            trials = {name: each.trial for name, each in readied.items()}
            if any(trial.status != "ok" for trial in trials.values()):
                raise self._ending(trials)
            if not self._timer:
                self._checked = trials
                self._compare(benches, scratch)
                on_device = all(each.clock == "device" for each in readied.values())
                repeats = min(each.repeats for each in readied.values())
                self._timer = {"clock": "device" if on_device else "wall", "repeats": repeats}
            tick = max(self._ask(benches, name, "use_timer", **self._timer) for name in REVISIONS)
            for side, series in self._series.items():
                if series.last_pair != number and not series.evidence.is_settled:
                    self._sample(benches, side, series, tick, coin)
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
                clock=self._timer["clock"],
                **{f"{name}_ms": getattr(arm, f"{revision}_ms") for name, arm in arms.items()},
                **(self._errors if revision == "head" else {}),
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

    def _ready(self, bench: Bench, name: Revision) -> Readied:
        return ready(bench, self._planned[name], guard=not self._timer and name == "head")

    def _ending(self, trials: dict[Revision, Trial]) -> _Ended:
        return _Ended(unmatched_row(trials["base"], trials["head"], self._allow_missing))

    def _ask(self, benches: dict[Revision, Bench], name: Revision, operation: str, **arguments: Any) -> Any:
        try:
            return benches[name].ask(operation, **arguments)
        except TracerCrashed:
            raise
        except WorkerDied as death:
            raise self._ending(self._checked | {name: self._planned[name].ended(death)}) from None

    def _compare(self, benches: dict[Revision, Bench], scratch: Path) -> None:
        if self._checked["base"].input_hash != self._checked["head"].input_hash:
            reason = "Its inputs differ, so it is not timed. If they should not, seed what generates them."
            raise _Ended(self._row(verdict="changed", reason=reason))
        # The base judges, so that a change cannot loosen the tolerance that it is held to.
        self._ask(benches, "head", "save_outputs", folder=str(scratch))
        try:
            found = benches["base"].ask("compare_outputs", folder=str(scratch))
        except WorkerDied as death:
            # Counted as the base's own failure, this would pass a head whose outputs nobody has checked.
            reason = f"Its outputs could not be compared. {death.message}"
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason)) from None
        worst = max(found.values(), key=lambda each: (bool(each["problem"]), each["relative_rmse"] or 0))
        self._errors = {name: worst[name] for name in ("max_abs", "relative_rmse", "equal_fraction")}
        if changed := [side for side in self._series if found[side]["problem"]]:
            reason = f"The outputs of its {' and '.join(changed)} changed: {worst['problem']}"
            figures = {"base": Figures(status="ok"), "head": Figures(status="mismatch", **self._errors)}
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason, **figures))

    def _sample(
        self, benches: dict[Revision, Bench], side: Side, series: Series, tick: float, coin: random.Random
    ) -> None:
        settings = benches["head"].job.settings
        taken: dict[Revision, list[float]] = {"base": [], "head": []}
        end = time.monotonic() + settings.budget
        for block in range(settings.blocks or BLOCKS_A_PAIR):
            if not settings.blocks and block >= _FEWEST_BLOCKS and time.monotonic() > end:
                break
            for name in block_order(REVISIONS, coin if settings.order == "mirrored" else None):
                reply = self._ask(benches, name, "sample", side=side)
                if isinstance(reply, dict):
                    benches[name].stop()
                    raise self._ending(self._checked | {name: self._checked[name].model_copy(update=reply)})
                taken[name].append(reply)
        for name in REVISIONS:
            series.samples[name] += taken[name]
        series.evidence.floor = tick / statistics.median(taken["base"])
        series.evidence.add(trimmed_mean(block_ratios(in_blocks(taken["base"]), in_blocks(taken["head"]))))


def ready(bench: Bench, planned: Planned, guard: bool) -> Readied:
    """Have a worker check and warm a trial. One that fails there may have spoiled the worker."""
    if planned.trial.error:
        return Readied(trial=planned.trial)
    try:
        readied = Readied.model_validate(
            bench.ask("ready", case=planned.case, trial=planned.trial, guard=guard)
        )
    except TracerCrashed:
        raise
    except WorkerDied as death:
        return Readied(trial=planned.ended(death))
    if readied.trial.failed:
        bench.stop()
    return readied
