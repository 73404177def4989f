"""Seeing one shape through its checks, its race and its winner's trial, whatever becomes of the workers."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

from qsabench.case.space import Config
from qsabench.checks.failure import Failed, Failure
from qsabench.jobs.tune.requests import RunningConfig, admit_config, begin_race, measure_config, run_race
from qsabench.jobs.tune.time_budget import TimeBudget
from qsabench.result.trial import Trial
from qsabench.result.tuning import Contest, Rejection, with_contest
from qsabench.trial.plan import SamplePlan
from qsabench.trial.race import Standings
from qsabench.worker.client import Planned, WorkerClient, retried

_LONGEST_ERROR = 600


class ShapeTuner:
    """`contest` has what is known of the shape so far, and `configs` the config of each number."""

    def __init__(
        self,
        client: WorkerClient,
        shape: Planned,
        contest: Contest,
        configs: Sequence[Config],
        running: RunningConfig,
        budget: TimeBudget,
    ) -> None:
        self._client, self._shape, self._contest, self._configs = client, shape, contest, configs
        self._running, self._budget = running, budget
        self._rejected = {each.config: each for each in contest.rejected}
        # Why the audited table's config cannot be used, if it cannot.
        self._entry_failure: Failure | None = None
        self.raced_seconds = 0.0

    def tune(self, numbers: Sequence[int], prefer: Callable[[list[int]], int]) -> Trial:
        """Race the configs of these numbers, and measure the one that `prefer` takes of the ties."""
        try:
            while True:
                if standings := retried(partial(self._race, numbers)):
                    self.raced_seconds += standings.seconds
                    facts = {
                        name: asdict(standings)[name] for name in ("ties", "behind_pct", "rounds", "samples")
                    }
                    self._contest = self._contest.model_copy(update=facts)
                    if trial := self.confirm(prefer(standings.ties), standings.plan):
                        return trial
        except Failed as failed:
            self._contest = self._contest.model_copy(update={"ties": [], "behind_pct": {}})
            return self._finished(failed.failure.ending(self._shape.trial), None)

    def confirm(self, number: int, plan: SamplePlan) -> Trial | None:
        """The trial of a config on fresh samples, with all of the guards. None if it fails them."""
        entry, entry_failure = self._contest.entry, self._entry_failure
        if entry and not entry_failure:
            try:
                return self._finished(self._trial(number, entry.config, plan), number)
            except Failed as failed:
                entry_failure = failed.failure
        # Only a trial against the control can tell whether the pick or the table's entry is at fault.
        try:
            alone = self._trial(number, None, plan)
        except Failed as failed:
            self._reject(number, failed.failure)
            return None
        if entry_failure:
            blamed = replace(entry_failure, message=f"The table's config: {entry_failure.message}")
            return self._finished(blamed.ending(self._shape.trial), number)
        return self._finished(alone, number)

    def _race(self, numbers: Sequence[int]) -> Standings | None:
        """None when a config has been rejected in a way that needs a fresh start."""
        client, case, entry = self._client, self._shape.case, self._contest.entry
        client.settle_control(case)
        client.ask(begin_race, case, str(self._running.path))
        if entry and not self._entry_failure:
            try:
                client.ask(admit_config, case, entry.config, None)
            except Failed as failed:
                self._entry_failure = failed.failure
        for number in [each for each in numbers if each not in self._rejected]:
            try:
                if client.is_running:
                    client.ask(admit_config, case, self._configs[number], number)
            except Failed as failed:
                self._reject(number, failed.failure)
        if all(number in self._rejected for number in numbers):
            raise self._nothing_left()

        self._running.note(None)
        standings = None
        try:
            while client.is_running and not standings:
                standings = client.ask(run_race, self._shape.trial.id, self._budget.racing)
        except Failed as failed:
            if self._running.number is None:
                raise
            self._reject(self._running.number, failed.failure)
        return standings

    def _trial(self, number: int, rival: Config | None, plan: SamplePlan) -> Trial:
        """Raises `Failed` unless the trial is `ok`."""
        client, shape = self._client, self._shape
        allowed: dict[str, object] = {"budget": self._budget.confirming}
        # Configs that cost the host the same differ only on the device, however short they are.
        if plan.clock == "device":
            allowed |= {"clock": "device", "repeats": client.job.settings.repeats if rival else plan.repeats}
        settings = client.job.settings.model_copy(update=allowed)

        def attempt() -> Trial:
            client.settle_control(shape.case)
            return client.ask(measure_config, shape.case, shape.trial, self._configs[number], rival, settings)

        trial = retried(attempt)
        if trial.status != "ok":
            raise Failed(Failure.of(trial))
        return trial.warned(client.warnings)

    def _reject(self, number: int, failure: Failure) -> None:
        error, crashed = failure.message[:_LONGEST_ERROR], not self._client.is_running
        self._rejected[number] = Rejection(config=number, status=failure.status, error=error, crashed=crashed)

    def _nothing_left(self) -> Failed:
        rejections = list(self._rejected.values())
        first = next((each for each in rejections if each.status != "skipped"), rejections[0])
        return Failed(Failure(first.status, f"No config can be used. The first: {first.error}"))

    def _finished(self, trial: Trial, pick: int | None) -> Trial:
        update = {"pick": pick, "rejected": list(self._rejected.values())}
        return with_contest(trial, self._contest.model_copy(update=update))
