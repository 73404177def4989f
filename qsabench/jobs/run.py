"""`run`: measure each selected trial in a worker, and save as it goes."""

from qsabench.checks.failure import Failed
from qsabench.jobs.journal import Journal
from qsabench.jobs.select import selected_trials
from qsabench.result.merge import Provenance
from qsabench.result.schema import Result
from qsabench.result.trial import Trial
from qsabench.trial.pipeline import run_trial
from qsabench.worker.client import Planned, WorkerClient, retried
from qsabench.worker.requests import get_provenance
from qsabench.worker.session import Session

# A finished trial, and what its worker knew afterwards, if it lived to tell.
Measured = tuple[Trial, Provenance | None]


def measure_trial(session: Session, case: int, blank: Trial) -> Measured:
    trial = run_trial(blank, *session.sides(case, blank.id))
    return session.after(trial), get_provenance(session)


def run(journal: Journal) -> Result:
    with journal.running() as client:
        journal.begin(selected_trials(client))
        for each in journal.pending():
            journal.add(*measure_planned(client, each))
    return journal.finish()


def measure_planned(client: WorkerClient, planned: Planned) -> Measured:
    def attempt() -> Measured:
        client.settle_control(planned.case)
        return client.ask(measure_trial, planned.case, planned.trial)

    if planned.trial.error:
        return planned.trial, None
    try:
        trial, provenance = retried(attempt)
    except Failed as failed:
        return failed.failure.ending(planned.trial), client.provenance() if client.is_running else None
    return trial.warned(client.warnings), provenance
