"""Results as the JSON that is saved."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import to_json

from qsabench.base.destination import Destination
from qsabench.result.comparison import Comparison
from qsabench.result.profile import Profile
from qsabench.result.schema import Result
from qsabench.result.trial import Trial

# A file up to this size is saved after every trial. Saving a larger one gets this share of the time.
_SMALL_BYTES = 2**18
_SAVING_SHARE = 0.05

Saved = Result | Comparison | Profile


def to_bytes(result: Saved) -> bytes:
    """JSON. A result has one trial a line."""
    if not isinstance(result, Result):
        return to_json(_without_trials(result), indent=1, inf_nan_mode="null") + b"\n"
    return _document(result, [_json(trial) for trial in result.trials])


class GrowingFile:
    """Keeps `file` a valid, unfinished result while trials are added. It has `saved` of them.

    Writing a large file after each of many quick trials would take longer than the trials. So then the
    last few wait for `save_if_due` or `save`.
    """

    def __init__(
        self, file: Destination, trials: Sequence[Trial] = (), now: Callable[[], float] = time.monotonic
    ) -> None:
        self._file, self._now, self._due = file, now, 0.0
        self._result, self._lines = Result(), [_json(trial) for trial in trials]
        self.saved = len(trials)

    def add(self, result: Result, trial: Trial) -> None:
        """`result` gives every field but the trials."""
        self._result = result
        self._lines.append(_json(trial))
        self.save_if_due()

    def save_if_due(self) -> None:
        if self._now() >= self._due:
            self.save()

    def save(self) -> None:
        if self.saved < len(self._lines):
            start = self._now()
            with self._file.drafting() as draft:
                size = draft.write_bytes(_document(self._result, self._lines))
            self.saved = len(self._lines)
            self._due = start + (self._now() - start) / _SAVING_SHARE if size > _SMALL_BYTES else 0.0


def _document(result: Result, lines: Sequence[bytes]) -> bytes:
    members = [_json(key) + b":" + _json(value) for key, value in _without_trials(result).items()]
    return b'{\n%b,\n"trials":[\n%b\n]\n}\n' % (b",\n".join(members), b",\n".join(lines))


def _without_trials(result: Saved) -> dict[str, Any]:
    fields = result.model_dump(exclude={"trials", "environment"}, by_alias=True)
    return fields | {"environment": result.environment.model_dump(exclude_none=True)}


def _json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
