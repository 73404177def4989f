"""One trial's base against its head, over successive pairs of processes."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qsabench.case.witness import Opinion
from qsabench.checks.failure import Failed
from qsabench.checks.numerics import Numerics
from qsabench.clocks.wall import Reading, WallClock
from qsabench.jobs.gate.outputs import compare_outputs, save_outputs
from qsabench.jobs.gate.requests import (
    Warmed,
    check_and_warm,
    judge_witnesses,
    needs_several_cores,
    save_witnesses,
    take_sample,
    use_timer,
)
from qsabench.jobs.gate.series import REVISIONS, Revision, Series
from qsabench.jobs.gate.sides import WorkerPair
from qsabench.machine.one_core import shared_core
from qsabench.result.comparison import (
    Figures,
    Row,
    Waivers,
    changed_inputs,
    have_same_inputs,
    undecided_reason,
    unmatched_row,
)
from qsabench.result.trial import Caution, Side, Trial
from qsabench.result.warnings import Implementation, StateUnchecked
from qsabench.stats.estimate import estimate, in_blocks
from qsabench.stats.schedule import MOST_BLOCKS, Blocks
from qsabench.stats.verdict import suspects_stalls
from qsabench.trial.plan import SamplePlan
from qsabench.trial.sampling import Sampler
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.protocol import Arguments, Request, Value

# A pair takes this many blocks of an arm, or as many as fit in this time: starting it took far longer.
_BLOCKS_A_PAIR, _SECONDS_A_PAIR, _MOST_BLOCKS_A_PAIR = 8, 0.15, 64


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
        self._compared: list[list[str | None]] = []
        self._numerics = Numerics(None)
        self._plans: list[SamplePlan] = []
        self._warnings: list[Caution] = []
        self._retried = self._has_threads = False
        self._ended: _Ended | None = None

    @property
    def is_settled(self) -> bool:
        if self._ended or not self._plans:
            return self._ended is not None
        series = self._series.values()
        return all(each.is_settled for each in series) or any(each.is_slower for each in series)

    def sample_in(self, pair: WorkerPair, number: int, scratch: Path, coin: random.Random) -> None:
        """Take this trial's samples in pair `number`. Inputs and outputs are compared where they are new."""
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
        side = min(arms, key=lambda side: self._series[side].rank())
        worst, reason = arms[side], None
        if worst.verdict == "slower":
            pairs = len(worst.pair_changes_pct)
            reason = f"Its {side} is {worst.change_pct:.1f}% slower, over {pairs} pairs of processes."
        elif worst.verdict == "inconclusive":
            undecided = undecided_reason(worst.change_pct, self._series[side].threshold, self._waivers)
            reason = undecided and f"{undecided} Raise --pairs, or look for what varies between processes."
        base, head = (
            Figures(
                status="ok",
                clock=worst.clock,
                **{f"{name}_ms": getattr(arm, f"{revision}_ms") for name, arm in arms.items()},
                **(self._errors() if revision == "head" else {}),
            )
            for revision in REVISIONS
        )
        warnings = [*self._checked["head"].warnings, *self._warnings]
        warnings += [each for series in self._series.values() for each in series.warnings()]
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
            warnings=list(dict.fromkeys(warnings)),
        )

    def _sample_arms(self, number: int, folder: str, coin: random.Random) -> None:
        warmed = {
            name: warm_up(self._clients[name], self._planned[name], guard=not self._plans and name == "head")
            for name in coin.sample(REVISIONS, 2)
        }
        trials = {name: trial for name, (trial, _) in warmed.items()}
        if any(trial.status != "ok" for trial in trials.values()):
            raise self._ending(trials)
        if not self._plans:
            self._checked = trials
        # A process may choose another kernel than the one before it did, and so compute something else.
        if (digests := _digests(trials)) not in self._compared:
            self._compare(trials, folder)
            self._compared.append(digests)
        self._plans = self._plans or _agreed(warmed["base"][1], warmed["head"][1])
        # Cores differ in speed from moment to moment, so the sides share one, unless that would hide threads.
        self._has_threads = self._has_threads or any(
            self._ask(name, needs_several_cores) for name in REVISIONS
        )
        core = None if self._has_threads else shared_core()
        for plan in self._plans:
            wanted = {
                side: series for side, series in self._series.items() if series.wants(plan.clock, number)
            }
            tick = max(self._ask(name, use_timer, plan, core) for name in REVISIONS) if wanted else 0
            for side, series in wanted.items():
                times = self._sample(side, coin, series.suspects_stalls(plan.clock))
                series.add(plan.clock, len(self._plans), number, times, tick)

    def _row(self, **fields: Any) -> Row:
        return Row(id=self.id, group=self._planned["head"].trial.group, **fields)

    def _errors(self) -> dict[str, Any]:
        names = ("max_abs", "relative_rmse", "equal_fraction", "kl", "top1")
        return {name: getattr(self._numerics, name) for name in names}

    def _ending(self, trials: dict[Revision, Trial]) -> _Ended:
        row = unmatched_row(trials["base"], trials["head"], self._waivers)
        return _Ended(row, retry=row is not None and row.verdict == "unchecked")

    def _ask(
        self,
        name: Revision,
        request: Request[Arguments, Value],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Value:
        try:
            return self._clients[name].ask(request, *args, **kwargs)
        except Failed as failed:
            self._clients[name].stop()
            raise self._ending(self._checked | {name: failed.failure.ending(self._checked[name])}) from None

    def _compare(self, trials: dict[Revision, Trial], folder: str) -> None:
        base, head = trials["base"], trials["head"]
        if not have_same_inputs(base, head):
            raise _Ended(self._row(**changed_inputs(base, head, self._waivers)))
        if (found := self._differences(folder, states=True)) is None:
            found, self._warnings = self._differences(folder, states=False), [StateUnchecked()]
        assert found
        self._numerics = max(found.values(), key=lambda each: (bool(each.problem), each.relative_rmse or 0))
        opinions, problems = self._opinions(folder), {}
        for side in self._series:
            # A side that is the control again has no witness of its own.
            opinion = opinions.get(side) or opinions.get("control") or Opinion()
            self._warnings += [Implementation(remark=text) for text in opinion.remarks]
            parts = [None if opinion.explains else found[side].problem, opinion.problem]
            if problem := " ".join(filter(None, parts)):
                problems[side] = problem
        if problems:
            reason = (
                f"The outputs of its {' and '.join(problems)} changed: {next(reversed(problems.values()))}"
            )
            figures = {"base": Figures(status="ok"), "head": Figures(status="mismatch", **self._errors())}
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason, **figures))

    def _opinions(self, folder: str) -> dict[Side, Opinion]:
        sides = self._ask("base", save_witnesses, folder)
        return self._ask("head", judge_witnesses, folder, sides) if sides else {}

    def _differences(self, folder: str, states: bool) -> dict[Side, Numerics] | None:
        """The head's errors. The base judges, so that a change cannot loosen its own tolerance."""
        varies = not self._plans
        self._ask("head", save_outputs, folder, states, varies)
        try:
            return self._clients["base"].ask(compare_outputs, folder, states, varies)
        except Failed as failed:
            # --allow-base-failure must not pass a head whose outputs may be what the base choked on.
            reason = f"Its outputs could not be compared. {failed}"
            raise _Ended(self._row(verdict="failed", fails=True, reason=reason), retry=True) from None

    def _sample(self, side: Side, coin: random.Random, at_length: bool) -> dict[Revision, list[float]]:
        """One arm's times on both sides. Suspected stalls take many calls to prove, and get the budget."""
        settings = self._clients["head"].job.settings
        mirror = coin if settings.order == "mirrored" else None

        def take(order: Sequence[Revision]) -> list[Reading]:
            return [self._ask(name, take_sample, side, lead_in=coin.randint(1, 2)) for name in order]

        def is_enough() -> bool:
            is_long = blocks.rounds >= _BLOCKS_A_PAIR and sampler.seconds > _SECONDS_A_PAIR
            if settings.blocks or at_length or not (is_long or blocks.rounds >= _MOST_BLOCKS_A_PAIR):
                return False
            base, head = (in_blocks([each.wall_ms for each in sampler.readings[name]]) for name in REVISIONS)
            return not suspects_stalls(estimate(base, head), settings.threshold)

        blocks = Blocks(REVISIONS, mirror, settings.blocks or MOST_BLOCKS)
        sampler = Sampler(blocks, take, WallClock(), math.inf if settings.blocks else settings.budget)
        while not (sampler.is_done or is_enough()):
            sampler.run(pause_after=0)
        return blocks.times


def warm_up(client: WorkerClient, planned: Planned, guard: bool) -> Warmed:
    """Have a worker check and warm a trial. One that fails there may have spoiled the worker."""
    if planned.trial.error:
        return planned.trial, []
    try:
        client.settle_control(planned.case)
        trial, plans = client.ask(check_and_warm, planned.case, planned.trial, guard)
    except Failed as failed:
        trial, plans = failed.failure.ending(planned.trial), []
    if trial.failed:
        client.stop()
    return trial, plans


def _digests(trials: dict[Revision, Trial]) -> list[str | None]:
    """The digests of both sides' inputs and outputs."""
    found = []
    for trial in (trials[name] for name in REVISIONS):
        found += [trial.input_hash, *(arm.output_hash for arm in (trial.control, trial.candidate) if arm)]
    return found


def _agreed(base: list[SamplePlan], head: list[SamplePlan]) -> list[SamplePlan]:
    """One way to sample for each clock that suits both sides."""
    shared = [
        SamplePlan(
            ours.clock,
            min(ours.repeats, theirs.repeats),
            ours.waits or theirs.waits,
            tuple(map(min, ours.factors, theirs.factors)),
        )
        for ours in base
        for theirs in head
        if ours.clock == theirs.clock
    ]
    return shared or [SamplePlan("wall", min(base[0].repeats, head[0].repeats), waits=True)]
