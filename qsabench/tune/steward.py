"""Seeing one shape through its checks, its race and its winner's trial, whatever becomes of the workers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from qsabench.case.space import Config
from qsabench.result.trial import Trial
from qsabench.result.tuning import Contest, Rejection, with_part
from qsabench.runner.bench import Bench, Planned, TracerCrashed
from qsabench.runner.messages import Measured
from qsabench.runner.process import WorkerDied
from qsabench.tune.breadcrumb import Breadcrumb
from qsabench.tune.messages import Answer, Fault, Standings
from qsabench.tune.pace import Pace

_LONGEST_ERROR = 600


class _Crash(Fault):
    healthy: bool = False


class _ShapeFailed(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Steward:
    """`contest` has what is known of the shape so far, and `configs` the config of each number."""

    def __init__(
        self,
        bench: Bench,
        shape: Planned,
        contest: Contest,
        configs: Sequence[Config],
        crumb: Breadcrumb,
        pace: Pace,
    ) -> None:
        self._bench, self._shape, self._contest, self._configs = bench, shape, contest, configs
        self._crumb, self._pace = crumb, pace
        self._rejected = {each.config: each for each in contest.rejected}
        self._entry_fault: Fault | None = None
        self.raced_seconds = 0.0

    def tune(self, numbers: Sequence[int], prefer: Callable[[list[int]], int]) -> Trial:
        """Race the configs of these numbers, and measure the one that `prefer` takes of the ties."""
        try:
            while True:
                try:
                    standings = self._race(numbers)
                except TracerCrashed:
                    continue
                if standings:
                    self.raced_seconds += standings.seconds
                    facts = standings.model_dump(exclude={"seconds", "repeats"})
                    self._contest = self._contest.model_copy(update=facts)
                    if trial := self.confirm(prefer(standings.ties), standings.repeats):
                        return trial
        except _ShapeFailed as failed:
            self._contest = self._contest.model_copy(update={"ties": [], "behind_pct": {}})
            return self._finished(_ended(self._shape.trial, failed.fault), None)

    def confirm(self, number: int, repeats: int | None) -> Trial | None:
        """The trial of a config on fresh samples, with all of the guards. None if it fails them."""
        entry = self._contest.entry
        if entry and not self._entry_fault:
            outcome = self._trial(number, entry.config, {})
            if isinstance(outcome, Trial):
                return self._finished(outcome, number)
        # Only a trial against the control can tell whether the pick or the table's entry is at fault.
        alone = self._trial(number, None, {"repeats": repeats} if repeats else {})
        if isinstance(alone, Fault):
            self._reject(number, alone)
            return None
        if entry:
            fault = self._entry_fault or outcome
            assert isinstance(fault, Fault)
            blamed = fault.model_copy(update={"error": f"The table's config: {fault.error}"})
            return self._finished(_ended(self._shape.trial, blamed), number)
        return self._finished(alone, number)

    def _race(self, numbers: Sequence[int]) -> Standings | None:
        """None when a config has been rejected in a way that needs a fresh start."""
        case, entry = self._shape.case, self._contest.entry
        if fault := self._ask("begin", case=case, crumb=str(self._crumb.path)).fault:
            raise _ShapeFailed(fault)
        if entry and not self._entry_fault:
            self._entry_fault = self._ask("admit", case=case, config=entry.config, number=None).fault
            if self._entry_fault and not self._entry_fault.healthy:
                return None
        for number in [each for each in numbers if each not in self._rejected]:
            if fault := self._ask("admit", case=case, config=self._configs[number], number=number).fault:
                self._reject(number, fault)
                if not fault.healthy:
                    return None
        if all(number in self._rejected for number in numbers):
            raise _ShapeFailed(self._nothing_left())

        self._crumb.clear()
        answer = Answer()
        while not (answer.fault or answer.standings):
            answer = self._ask("lap", identifier=self._shape.trial.id, seconds=self._pace.racing)
        if answer.fault:
            if self._crumb.last is None:
                raise _ShapeFailed(answer.fault)
            self._reject(self._crumb.last, answer.fault)
        return answer.standings

    def _trial(self, number: int, rival: Config | None, settings: Mapping[str, Any]) -> Trial | Fault:
        request = {"case": self._shape.case, "trial": self._shape.trial, "config": self._configs[number]}
        allowed = {"budget": self._pace.confirming, **settings}
        try:
            reply = self._bench.ask("confirm", **request, rival=rival, settings=allowed)
        except TracerCrashed:
            return self._trial(number, rival, settings)
        except WorkerDied as death:
            return _Crash(status="error", error=death.message, detail=death.detail)
        measured = Measured.model_validate(reply)
        if not measured.healthy:
            self._bench.stop()
        trial = measured.trial
        if trial.status != "ok":
            return Fault(status=trial.status, error=trial.error or "", detail=trial.error_detail)
        return trial.model_copy(update={"warnings": trial.warnings + self._bench.warnings})

    def _ask(self, operation: str, **arguments: Any) -> Answer:
        try:
            answer = Answer.model_validate(self._bench.ask(operation, **arguments))
        except TracerCrashed:
            raise
        except WorkerDied as death:
            return Answer(fault=_Crash(status="error", error=death.message, detail=death.detail))
        if answer.fault and not answer.fault.healthy:
            self._bench.stop()
        return answer

    def _reject(self, number: int, fault: Fault) -> None:
        self._rejected[number] = Rejection(
            config=number,
            status=fault.status,
            error=fault.error[:_LONGEST_ERROR],
            crashed=isinstance(fault, _Crash) or not fault.healthy,
        )

    def _nothing_left(self) -> Fault:
        rejections = list(self._rejected.values())
        first = next((each for each in rejections if each.status != "skipped"), rejections[0])
        return Fault(status=first.status, error=f"No config can be used. The first: {first.error}")

    def _finished(self, trial: Trial, pick: int | None) -> Trial:
        update = {"pick": pick, "rejected": list(self._rejected.values())}
        return with_part(trial, self._contest.model_copy(update=update))


def _ended(trial: Trial, fault: Fault) -> Trial:
    return trial.model_copy(
        update={"status": fault.status, "error": fault.error, "error_detail": fault.detail}
    )
