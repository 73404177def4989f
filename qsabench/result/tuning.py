"""What `tune` adds to a result, and to each of its trials, under the key `tuning`."""

from typing import Any

from qsabench.result.schema import Result
from qsabench.result.trial import Amount, Record, Status, Trial

KEY = "tuning"


class Tuning(Record):
    """A tuning's `configs`, which trials name by place. `unused` are the audited table's other fields."""

    platform: str
    configs: list[dict[str, Any]]
    audit: str | None = None
    unused: list[str] = []


class Rejection(Record):
    """A config that was out of the running for one shape. One that `crashed` took its worker with it."""

    config: int
    status: Status
    error: str
    crashed: bool = False


class AuditedEntry(Record):
    """What an audited table has for a shape, as the kernel takes it."""

    key: str
    config: dict[str, Any]


class Contest(Record):
    """One shape's race. `ties` are as good as its best, which is the first of them."""

    key: str
    pick: int | None = None
    ties: list[int] = []
    behind_pct: dict[int, Amount] = {}
    rounds: int = 0
    samples: int = 0
    rejected: list[Rejection] = []
    entry: AuditedEntry | None = None


def tuning_of(result: Result) -> Tuning | None:
    return result.part(KEY, Tuning, "the result")


def contest_of(trial: Trial) -> Contest | None:
    return trial.part(KEY, Contest, trial.id)


def with_contest(trial: Trial, contest: Contest) -> Trial:
    return trial.model_copy(update={KEY: contest.model_dump(mode="json")})


def entry_loses(trial: Trial, tuning: Tuning) -> bool:
    """Whether an audit found the tuner's pick faster than a different config in the table."""
    contest = contest_of(trial)
    if not contest or not contest.entry or contest.pick is None or trial.verdict != "faster":
        return False
    return [contest.entry.config] != tuning.configs[contest.pick : contest.pick + 1]


def has_findings(result: Result) -> bool:
    """Whether a trial failed or, in an audit, an entry loses."""
    tuning = tuning_of(result)
    return result.failed or any(tuning and entry_loses(trial, tuning) for trial in result.trials)
