"""A whole tuning: a run with one trial for each shape, whose picks then go into a table."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.result.merge import combined
from qsabench.result.schema import Result
from qsabench.result.trial import Trial
from qsabench.result.tuning import Contest, Tuning, contest_of, tuning_of, with_part
from qsabench.runner.bench import Bench, Planned
from qsabench.runner.job import Job
from qsabench.runner.process import WorkerDied
from qsabench.runner.progress import Progress
from qsabench.runner.run import Run
from qsabench.tables.write import check_table, write_table
from qsabench.tune.breadcrumb import Breadcrumb
from qsabench.tune.goal import Goal, set_aside
from qsabench.tune.pace import Pace
from qsabench.tune.picks import choose
from qsabench.tune.plan import Plan
from qsabench.tune.steward import Steward

# A config that takes down its worker at this many shapes is not tried again: a hang costs --timeout.
_MOST_CRASHES = 2


class Tune(Run):
    session = "qsabench.tune.session:TuneSession"

    def __init__(
        self,
        job: Job,
        goal: Goal,
        out: Path | None = None,
        shard: tuple[int, int] | None = None,
        resume: bool = False,
        command: Sequence[str] = (),
        progress: Progress | None = None,
    ) -> None:
        if job.variants:
            # Among candidates, the variant is a field of the config.
            job = job.model_copy(update={"variants": [], "params": job.params | {"variant": job.variants}})
        super().__init__(job, out or goal.evidence_path(shard), shard, resume, command, progress)
        goal.check_evidence(self.path)
        self._goal, self._pace = goal, Pace(job.settings.budget, goal.total_budget)
        self._plan, self._tuning = Plan(), Tuning(platform="", configs=[])
        self._times_tied, self._crashes = Counter[int](), Counter[int]()
        self._last_pick: int | None = None
        self._shapes_left = 0
        self.written = 0

    def execute(self) -> Result:
        with tempfile.TemporaryDirectory(prefix="qsabench-") as scratch:
            self._crumb = Breadcrumb(Path(scratch, "config"))
            result = super().execute()
        picks = {
            each.key: self._tuning.configs[each.pick] for each in _contests(result) if each.pick is not None
        }
        if self._goal.table and picks:
            write_table(self._goal.table, self._tuning.platform, picks)
            self.written = len(picks)
        return result

    def plan(self, bench: Bench) -> list[Planned]:
        goal, plan = self._goal, Plan.of(bench)
        device = bench.opened.environment.device_name
        platform, keys = goal.platform_in(goal.table or goal.audit, device), plan.keys()
        if goal.table:
            check_table(goal.table, platform, keys, plan.configs)
        self._plan, self._tuning = plan, Tuning(platform=platform, configs=plan.configs)
        if goal.audit:
            self._tuning = plan.audited(goal.audit, goal.platform or device, self._tuning)
        is_default = self.path == goal.evidence_path(self._shard)
        if is_default and not self._resume and (moved := set_aside(self.path, platform, set(keys))):
            self._progress.say(f"The evidence for the table's other entries is now in {moved}.")
        return plan.shapes

    def new_result(self, bench: Bench, planned: list[Planned]) -> Result:
        return with_part(super().new_result(bench, planned), self._tuning)

    def is_out_of_time(self) -> bool:
        return self._pace.is_spent

    def measure_all(self, result: Result, bench: Bench, planned: list[Planned]) -> Result:
        self._check_same_tuning(result)
        for contest in _contests(result):
            self._learn(contest)
        self._shapes_left = len(planned) - len(result.trials)
        result = super().measure_all(result, bench, planned)
        return self._settled(result, bench)

    def measure(self, each: Planned, bench: Bench, result: Result) -> tuple[Trial, Result]:
        self._pace.begin(self._shapes_left)
        self._shapes_left -= 1
        if each.trial.error:
            return each.trial, result
        offered = self._plan.numbers[each.trial.id]
        numbers = [number for number in offered if self._crashes[number] < _MOST_CRASHES] or offered
        steward = self._steward(bench, each, self._plan.contests[each.trial.id])
        trial = steward.tune(numbers, self._preferred)
        self._pace.end(steward.raced_seconds)
        if contest := contest_of(trial):
            self._learn(contest)
            if contest.pick is not None:
                with suppress(WorkerDied):
                    result = combined(result, bench.learned())
        return trial, result

    def _settled(self, result: Result, bench: Bench) -> Result:
        """Choose among the ties with every shape in view, and measure the picks that this changes."""
        contests = {trial.id: contest_of(trial) for trial in result.trials}
        raced = [each for each in contests.values() if each and each.ties]
        picks = choose(
            {each.key: self._sound(each.ties) for each in raced},
            {each.key: self._near(each) for each in raced},
        )
        shapes, trials = {each.trial.id: each for each in self._plan.shapes}, []
        for trial in result.trials:
            contest = contests[trial.id]
            if contest and picks.get(contest.key, contest.pick) != contest.pick and not self._pace.is_spent:
                self._progress.working_on(f"settling {trial.id}")
                steward = self._steward(bench, shapes[trial.id], contest)
                repeats = trial.repeats if trial.clock == "device" else None
                trial = steward.confirm(picks[contest.key], repeats) or trial
            trials.append(trial)
        return result.model_copy(update={"trials": trials})

    def _steward(self, bench: Bench, shape: Planned, contest: Contest) -> Steward:
        return Steward(bench, shape, contest, self._tuning.configs, self._crumb, self._pace)

    def _preferred(self, ties: list[int]) -> int:
        """A guess at the final choice, so that few picks need a second trial."""
        return min(self._sound(ties), key=lambda tie: (tie != self._last_pick, -self._times_tied[tie], tie))

    def _sound(self, ties: list[int]) -> list[int]:
        """A table also serves shapes that were never tried, so a config that crashed anywhere is avoided."""
        return [tie for tie in ties if not self._crashes[tie]] or ties

    def _near(self, contest: Contest) -> list[int]:
        threshold = self._job.settings.threshold
        return [n for n, pct in contest.behind_pct.items() if pct <= threshold and not self._crashes[n]]

    def _learn(self, contest: Contest) -> None:
        # Where nothing ran, the fault may be the shape's, as with one that is too large for the memory.
        if contest.pick is not None:
            self._last_pick = contest.pick
            self._times_tied.update(contest.ties)
            self._crashes.update(each.config for each in contest.rejected if each.crashed)

    def _check_same_tuning(self, result: Result) -> None:
        entries = {each.key: each.entry for each in self._plan.contests.values()}
        known = range(len(self._tuning.configs))
        if tuning_of(result) != self._tuning or any(
            entries.get(each.key) != each.entry
            or any(n not in known for n in (*each.ties, *each.behind_pct, each.pick or 0))
            for each in _contests(result)
        ):
            raise InputError(
                f"{self.path} cannot be resumed, because the configs, the platform or the audited table "
                "changed. Undo that, or start afresh without --resume."
            )


def _contests(result: Result) -> list[Contest]:
    return [contest for trial in result.trials if (contest := contest_of(trial))]
