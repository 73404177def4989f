"""Asking a worker for the hashes of a benchmark's trials."""

from qsabench.checks.failure import Failed
from qsabench.jobs.golden.records import TrialOutputs
from qsabench.jobs.golden.requests import hash_outputs
from qsabench.jobs.progress import Progress
from qsabench.result.trial import Trial
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.job import Job
from qsabench.worker.process import Launch

# Tells a benchmark not to choose among its functions by timing them, which would leave the bits to chance.
UNTIMED = {"QSABENCH_GOLDEN": "1"}


def problem_of(trial: Trial) -> str:
    """Why a trial gave no hashes."""
    return "\n".join(filter(None, [f"{trial.status}: {trial.error}", trial.error_detail]))


class TrialHasher(WorkerClient):
    def __init__(self, job: Job, progress: Progress) -> None:
        # Records name no capture unless --capture did, and must mean the same inputs on every machine.
        job = job.model_copy(update={"gpu_capture": None})
        super().__init__(job, Launch(environment=UNTIMED, show_output=progress.say), measuring=False)
        self._by_case: dict[int, TrialOutputs] = {}

    @property
    def device(self) -> str:
        return f"{self.opened.environment.device_name} ({self.opened.environment.backend})"

    def hash(self, planned: Planned) -> TrialOutputs | Trial:
        """The hashes, or else the trial, whose status and error say why there are none."""
        case, trial = planned.case, planned.trial
        if trial.error:
            return trial
        try:
            self._by_case[case] = self.ask(hash_outputs, case, trial.id, self._by_case.get(case))
        except Failed as failed:
            # A changed input can stick to the module that holds it.
            if failed.failure.status != "skipped":
                self.stop()
            return failed.failure.ending(trial)
        return self._by_case[case]
