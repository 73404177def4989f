"""Asking a worker for the hashes of a benchmark's trials."""

from pydantic import BaseModel

from qsabench.golden.records import TrialOutputs
from qsabench.result.trial import Trial
from qsabench.runner.bench import Bench, Planned
from qsabench.runner.job import Job
from qsabench.runner.process import Launch, WorkerDied
from qsabench.runner.progress import Progress

SESSION = "qsabench.golden.session:GoldenSession"
# Tells a benchmark not to choose among its functions by timing them, which would leave the bits to chance.
UNTIMED = {"QSABENCH_GOLDEN": "1"}


class Hashed(BaseModel):
    """Without `outputs`, the trial's status and error say why there are none."""

    trial: Trial
    outputs: TrialOutputs | None = None

    @property
    def problem(self) -> str:
        return "\n".join(filter(None, [f"{self.trial.status}: {self.trial.error}", self.trial.error_detail]))


def open_bench(job: Job, progress: Progress) -> Bench:
    return Bench(job, Launch(environment=UNTIMED, show_output=progress.say), SESSION, measuring=False)


def device_of(bench: Bench) -> str:
    environment = bench.opened.environment
    return f"{environment.device_name} ({environment.backend})"


def hash_trial(bench: Bench, planned: Planned) -> Hashed:
    if planned.trial.error:
        return Hashed(trial=planned.trial)
    try:
        hashed = Hashed.model_validate(bench.ask("hashes", case=planned.case, trial=planned.trial))
    except WorkerDied as death:
        return Hashed(trial=planned.ended(death))
    # An error on a GPU can stick to the process, and a changed input to the module that holds it.
    if hashed.trial.failed:
        bench.stop()
    return hashed
