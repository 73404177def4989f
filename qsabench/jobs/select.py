"""Choosing among a target's trials."""

from collections import Counter
from collections.abc import Iterable

from qsabench.base.errors import InputError, unknown
from qsabench.result.ids import is_wanted, matches
from qsabench.result.schema import MOST_TRIALS
from qsabench.result.trial import WHOLE_CASE, Trial
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.job import Job


def selected_trials(client: WorkerClient) -> list[Planned]:
    """The trials that the job asks for. A name that matches nothing is an error."""
    job, planned = client.job, all_trials(client)
    check_names(client, [each.trial for each in planned])
    chosen = [each for each in planned if is_selected(job, each.trial, client.opened.unused_keys)]
    if not chosen:
        raise InputError(
            f"No trial of {job.target} is selected. `qsabench list {job.target}` shows them all."
        )
    return chosen


def all_trials(client: WorkerClient) -> list[Planned]:
    return distinct(client.all_trials(), client.job.target)


def distinct(planned: list[Planned], target: str) -> list[Planned]:
    if len(planned) > MOST_TRIALS:
        raise InputError(f"{target} has more than the limit of {MOST_TRIALS:,} trials. Split it.")
    for identifier, count in Counter(each.trial.id for each in planned).items():
        if count > 1:
            raise InputError(
                f"{target} has {count} trials called {identifier}. Give them other names or params."
            )
    return planned


def check_names(client: WorkerClient, trials: list[Trial], fields: Iterable[str] = ()) -> None:
    """Refuse a variant, key or filter that fits none of `trials`. The `fields` of configs are keys too."""
    job, opened = client.job, client.opened
    for pattern in job.filters:
        if trials and not any(_fits(pattern, trial) for trial in trials):
            raise InputError(
                f"--filter {pattern!r} matches no trial. It is held against whole ids, such as "
                f"{trials[0].id!r}; `qsabench list {job.target}` shows them all."
            )
    # A case that could not be built may have had the missing name, and its own error says more.
    if any(trial.variant == WHOLE_CASE for trial in trials):
        return
    own_keys = dict.fromkeys([*fields, *(key for trial in trials for key in trial.candidate_params)])
    for key in opened.unused_keys:
        if key not in own_keys:
            raise unknown("key", key, [*own_keys, *opened.known_keys], job.target)
    variants = {trial.variant: None for trial in trials}
    for variant in job.variants:
        if variant not in variants:
            raise unknown("variant", variant, variants, job.target)


def is_selected(job: Job, trial: Trial, candidate_keys: list[str]) -> bool:
    if job.filters and not any(_fits(pattern, trial) for pattern in job.filters):
        return False
    if trial.variant == WHOLE_CASE:
        return True
    if job.variants and trial.variant not in job.variants:
        return False
    return is_wanted(trial.params, {key: job.params[key] for key in candidate_keys if key in trial.params})


def in_shard(planned: list[Planned], shard: tuple[int, int] | None) -> list[Planned]:
    """Every Nth trial, which spreads cheap and costly cases evenly."""
    return planned[shard[0] - 1 :: shard[1]] if shard else planned


def _fits(pattern: str, trial: Trial) -> bool:
    return _may_match(pattern, trial) if trial.variant == WHOLE_CASE else matches(pattern, trial.id)


def _may_match(pattern: str, case: Trial) -> bool:
    """Whether `pattern` could match a trial of a case whose variants are unknown."""
    group, slash, rest = pattern.partition("/")
    if not slash:
        return pattern.startswith(("*", "?")) or matches(group, f"{case.group}/")
    params = rest.partition("[")[2]
    return matches(group, case.group) and (not params or matches(f"*[{params}", case.id))
