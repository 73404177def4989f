"""Asking a worker for the hashes of a benchmark's trials."""

from dataclasses import dataclass

from qsabench.checks.failure import Failed
from qsabench.jobs.golden.records import TrialOutputs
from qsabench.jobs.golden.requests import HashOutputs
from qsabench.jobs.progress import Progress
from qsabench.result.trial import Trial
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.job import Job
from qsabench.worker.process import Launch

# Tells a benchmark not to choose among its functions by timing them, which would leave the bits to chance.
UNTIMED = {"QSABENCH_GOLDEN": "1"}


@dataclass(frozen=True)
class Hashed:
    """Without `outputs`, the trial's status and error say why there are none."""

    trial: Trial
    outputs: TrialOutputs | None = None

    @property
    def problem(self) -> str:
        return "\n".join(filter(None, [f"{self.trial.status}: {self.trial.error}", self.trial.error_detail]))


class TrialHasher(WorkerClient):
    def __init__(self, job: Job, progress: Progress) -> None:
        super().__init__(job, Launch(environment=UNTIMED, show_output=progress.say), measuring=False)
        self._by_case: dict[int, TrialOutputs] = {}

    @property
    def device(self) -> str:
        return f"{self.opened.environment.device_name} ({self.opened.environment.backend})"

    def hash(self, planned: Planned) -> Hashed:
        case, trial = planned.case, planned.trial
        if trial.error:
            return Hashed(trial)
        try:
            self._by_case[case] = self.ask(HashOutputs(case, trial.id, self._by_case.get(case)))
        except Failed as failed:
            # A changed input can stick to the module that holds it.
            if failed.failure.status != "skipped":
                self.stop()
            return Hashed(failed.failure.ending(trial))
        return Hashed(trial.model_copy(update={"status": "ok"}), self._by_case[case])
