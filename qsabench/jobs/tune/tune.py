"""A whole tuning: a run with one trial for each shape, whose picks then go into a table."""

import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.checks.failure import Failed
from qsabench.jobs.journal import Journal
from qsabench.jobs.tune.goal import Goal, set_aside
from qsabench.jobs.tune.picks import choose
from qsabench.jobs.tune.plan import TuningPlan
from qsabench.jobs.tune.requests import RunningConfig
from qsabench.jobs.tune.shape import ShapeTuner
from qsabench.jobs.tune.time_budget import TimeBudget
from qsabench.result.schema import Result
from qsabench.result.trial import Trial
from qsabench.result.tuning import KEY, Contest, Tuning, contest_of, tuning_of
from qsabench.tables.write import check_table, write_table
from qsabench.trial.plan import SamplePlan
from qsabench.worker.client import Planned
from qsabench.worker.job import Job

# A config that takes down its worker at this many shapes is not tried again: a hang costs --timeout.
_MOST_CRASHES = 2


def as_tuning(job: Job) -> Job:
    # Among candidates, the variant is a field of the config.
    params = job.params | ({"variant": job.variants} if job.variants else {})
    return job.model_copy(update={"variants": [], "params": params, "tuning": True})


class Tuner:
    """The journal's job comes from `as_tuning`. After `run`, the table has `written` new entries."""

    def __init__(self, journal: Journal, goal: Goal) -> None:
        goal.check_evidence(journal.path)
        self.journal, self._goal = journal, goal
        self._budget = TimeBudget(journal.job.settings.budget, goal.total_budget)
        self._plan, self._tuning = TuningPlan(), Tuning(platform="", configs=[])
        self._times_tied, self._crashes = Counter[int](), Counter[int]()
        self._last_pick: int | None = None
        self.written = 0

    def run(self) -> Result:
        journal = self.journal
        with tempfile.TemporaryDirectory(prefix="qsabench-") as scratch, journal.running():
            self._running = RunningConfig(Path(scratch, "config"))
            self._make_plan()
            journal.begin(self._plan.shapes, **{KEY: self._tuning.model_dump(mode="json")})
            self._check_same_tuning()
            for contest in _contests(journal.trials):
                self._learn(contest)
            for shape in journal.pending():
                if self._budget.is_spent:
                    break
                self._tune(shape)
            journal.trials = self._settled(journal.trials)
        result, configs = journal.finish(), self._tuning.configs
        picks = {each.key: configs[each.pick] for each in _contests(result.trials) if each.pick is not None}
        if self._goal.table and picks:
            write_table(self._goal.table, self._tuning.platform, picks)
            self.written = len(picks)
        return result

    def _make_plan(self) -> None:
        journal, goal, plan = self.journal, self._goal, TuningPlan.of(self.journal.client)
        device = journal.client.opened.environment.device_name
        platform, keys = goal.platform_in(goal.table or goal.audit, device), plan.keys()
        if goal.table:
            check_table(goal.table, platform, keys, plan.configs)
        self._plan, self._tuning = plan, Tuning(platform=platform, configs=plan.configs)
        if goal.audit:
            self._tuning = plan.audited(goal.audit, goal.platform or device, self._tuning)
        is_default = journal.path == goal.evidence_path(journal.shard)
        if is_default and not journal.resume and (moved := set_aside(journal.path, platform, set(keys))):
            journal.progress.say(f"The evidence for the table's other entries is now in {moved}.")

    def _tune(self, shape: Planned) -> None:
        self._budget.begin(self.journal.remaining())
        trial, provenance = shape.trial, None
        if not trial.error:
            offered = self._plan.numbers[trial.id]
            numbers = [number for number in offered if self._crashes[number] < _MOST_CRASHES] or offered
            tuner = self._shape_tuner(shape, self._plan.contests[trial.id])
            trial = tuner.tune(numbers, self._preferred)
            self._budget.end(tuner.raced_seconds)
        if (contest := contest_of(trial)) and contest.pick is not None:
            self._learn(contest)
            with suppress(Failed):
                provenance = self.journal.client.provenance()
        self.journal.add(trial, provenance)

    def _settled(self, trials: list[Trial]) -> list[Trial]:
        """Choose among the ties with every shape in view, and measure the picks that this changes."""
        raced = [each for each in _contests(trials) if each.ties]
        picks = choose(
            {each.key: self._sound(each.ties) for each in raced},
            {each.key: self._near(each) for each in raced},
        )
        shapes, settled = {each.trial.id: each for each in self._plan.shapes}, []
        for trial in trials:
            contest = contest_of(trial)
            if contest and picks.get(contest.key, contest.pick) != contest.pick and not self._budget.is_spent:
                self.journal.progress.working_on(f"settling {trial.id}")
                plan = SamplePlan(trial.clock, trial.repeats)
                trial = (
                    self._shape_tuner(shapes[trial.id], contest).confirm(picks[contest.key], plan) or trial
                )
            settled.append(trial)
        return settled

    def _shape_tuner(self, shape: Planned, contest: Contest) -> ShapeTuner:
        return ShapeTuner(
            self.journal.client, shape, contest, self._tuning.configs, self._running, self._budget
        )

    def _preferred(self, ties: list[int]) -> int:
        """A guess at the final choice, so that few picks need a second trial."""
        return min(self._sound(ties), key=lambda tie: (tie != self._last_pick, -self._times_tied[tie], tie))

    def _sound(self, ties: list[int]) -> list[int]:
        """A table also serves shapes that were never tried, so a config that crashed anywhere is avoided."""
        return [tie for tie in ties if not self._crashes[tie]] or ties

    def _near(self, contest: Contest) -> list[int]:
        threshold = self.journal.job.settings.threshold
        return [n for n, pct in contest.behind_pct.items() if pct <= threshold and not self._crashes[n]]

    def _learn(self, contest: Contest) -> None:
        # Where nothing ran, the fault may be the shape's, as with one that is too large for the memory.
        if contest.pick is not None:
            self._last_pick = contest.pick
            self._times_tied.update(contest.ties)
            self._crashes.update(each.config for each in contest.rejected if each.crashed)

    def _check_same_tuning(self) -> None:
        entries = {each.key: each.entry for each in self._plan.contests.values()}
        known = range(len(self._tuning.configs))
        if tuning_of(self.journal.result) != self._tuning or any(
            entries.get(each.key) != each.entry
            or any(n not in known for n in (*each.ties, *each.behind_pct, each.pick or 0))
            for each in _contests(self.journal.trials)
        ):
            raise InputError(
                f"{self.journal.path} cannot be resumed, because the configs, the platform or the audited "
                "table changed. Undo that, or start afresh without --resume."
            )


def _contests(trials: list[Trial]) -> list[Contest]:
    return [contest for trial in trials if (contest := contest_of(trial))]
