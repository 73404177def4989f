"""`check`: search each selected trial for a difference, and save as it goes. Nothing is timed."""

import time
from dataclasses import replace
from functools import partial

from qsabench.checks.attempts import COMPILING_SECONDS
from qsabench.checks.failure import Failed
from qsabench.jobs.check.command import reproducing_command
from qsabench.jobs.check.requests import Build, CheckedBuild, ControlWork, check_build, check_given
from qsabench.jobs.check.search import Search
from qsabench.jobs.check.sizes import in_words
from qsabench.jobs.journal import Journal
from qsabench.jobs.select import selected_trials
from qsabench.result.schema import Result
from qsabench.result.trial import Counterexample, Trial
from qsabench.worker.client import Planned, retried

_SCOPE = "Outputs on the given inputs, and on other values, layouts and sizes. Nothing was timed."
# A control may never end at another size. It gets this many times as long as the given size's whole check,
# and at least the time to compile.
_PATIENCE = 3
_OF_THE_FAILURE = (
    "status",
    "error_detail",
    "error_origin",
    "max_abs",
    "relative_rmse",
    "equal_fraction",
    "worst",
)


def check(journal: Journal) -> Result:
    with journal.running() as client:
        journal.begin(selected_trials(client), timed=False, method=None, peaks=None, scope=_SCOPE)
        for each in journal.pending():
            trial = each.trial if each.trial.error else _searched(journal, each)
            journal.add(trial, client.provenance() if client.is_running else None)
    return journal.finish()


def _searched(journal: Journal, planned: Planned) -> Trial:
    start = time.monotonic()
    try:
        given, params = retried(lambda: journal.client.ask(check_given, planned.case, planned.trial))
    except Failed as failed:
        return failed.failure.ending(planned.trial)
    if given.finding == "broken":
        return given.trial
    patience = max(COMPILING_SECONDS, _PATIENCE * (time.monotonic() - start))
    search = Search(partial(_ask, journal, planned, patience), given, params, journal.job.settings.budget)
    found = search.failure()
    trial = _with_builds(given, search.checked)
    if found is None:
        return trial
    example = (found.trial.counterexample or Counterexample(input="any of its inputs")).model_copy(
        update={
            "params": trial.params | params | found.build.params,
            "seed": found.build.seed,
            "command": reproducing_command(journal.result, trial, found.build),
            "arrays": list(found.work.arrays),
        }
    )
    error = found.trial.error if found is given else f"With {_name(found, given)}: {found.trial.error}"
    figures = {name: getattr(found.trial, name) for name in _OF_THE_FAILURE}
    return trial.model_copy(update={**figures, "error": error, "counterexample": example})


def _ask(
    journal: Journal, planned: Planned, patience: float, build: Build, beside: ControlWork, seconds: float
) -> CheckedBuild:
    """A crash or a hang is the candidate's only if the control survives the same check alone."""
    journal.progress.working_on(f"{planned.trial.id} {in_words(build.params)}")
    arguments = planned.case, planned.trial, build, beside, seconds, patience
    try:
        return retried(lambda: journal.client.ask(check_build, *arguments))
    except Failed as failed:
        ended = CheckedBuild(build, "unusable", failed.failure.ending(planned.trial))
    try:
        alone = retried(lambda: journal.client.ask(check_build, *arguments, alone=True))
    except Failed:
        return ended
    is_candidates = alone.finding == "agrees" and ended.trial.error_origin == "user"
    return replace(ended, finding="broken", work=alone.work) if is_candidates else ended


def _with_builds(given: CheckedBuild, others: list[CheckedBuild]) -> Trial:
    """The given build's trial, with the other builds that were checked or refused."""
    checked, refused = [], list(given.trial.inputs_refused)
    for each in others:
        if each.finding in ("agrees", "differs"):
            checked.append(_name(each, given))
        elif each.finding == "refused":
            refused.append(_name(each, given))
    lists = {"sizes_checked": checked, "inputs_refused": refused}
    return given.trial.model_copy(update={name: list(dict.fromkeys(each)) for name, each in lists.items()})


def _name(checked: CheckedBuild, given: CheckedBuild) -> str:
    """Such as "rows=1, cols=33". The seed is named only if nothing else differs."""
    return in_words(checked.build.params) or f"seed {checked.build.seed}"
