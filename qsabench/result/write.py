"""Results as the JSON that is saved."""

import os
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from qsabench.base.destination import Destination
from qsabench.base.files import resolved, writing
from qsabench.result.comparison import Comparison
from qsabench.result.profile import Profile
from qsabench.result.schema import Result
from qsabench.result.trial import Trial

# A file up to this size is saved after every trial. Saving a larger one gets this share of the time.
_SMALL_BYTES = 2**18
_SAVING_SHARE = 0.05

Saved = Result | Comparison | Profile


def to_bytes(result: Saved) -> bytes:
    """The JSON that is saved. A result has one trial a line."""
    if not isinstance(result, Result):
        return to_json(_without_trials(result), indent=1, inf_nan_mode="null") + b"\n"
    return _document(result, [_json(trial) for trial in result.trials])


class GrowingFile:
    """Keeps `file` a valid, unfinished result while trials are added. It has `saved` of them.

    Writing a large file after each of many quick trials would take longer than the trials. So then the last
    few wait for `save_if_due` or `save`, in a hidden file from which `with_waiting_trials` recovers them.
    """

    def __init__(
        self, file: Destination, trials: Sequence[Trial] = (), now: Callable[[], float] = time.monotonic
    ) -> None:
        self._file, self._now, self._due = file, now, 0.0
        self._waiting = _waiting_path(file.path)
        self._result, self._lines = Result(), [_json(trial) for trial in trials]
        self.saved = len(trials)

    def add(self, result: Result, trial: Trial) -> None:
        """Add a finished trial. `result` gives every field but the trials."""
        self._lines.append(_json(trial))
        is_news, self._result = result != self._result, result
        if is_news or self._now() >= self._due:
            self.save()
        else:
            with writing(self._file.path), self._waiting.open("ab") as file:
                file.write(self._lines[-1] + b"\n")

    def save_if_due(self) -> None:
        if self._now() >= self._due:
            self.save()

    def save(self) -> None:
        if self.saved < len(self._lines):
            start, content = self._now(), _document(self._result, self._lines)
            self._write(content)
            self._due = start + (self._now() - start) / _SAVING_SHARE if len(content) > _SMALL_BYTES else 0.0

    def finish(self, result: Result) -> None:
        self._write(to_bytes(result))

    def _write(self, content: bytes) -> None:
        self._file.write(content)
        self.saved = len(self._lines)
        self._waiting.unlink(missing_ok=True)


def with_waiting_trials(result: Result, path: Path) -> Result:
    """The `result` at `path`, with the trials that were still waiting to be saved when its run was killed."""
    trials = {trial.id: trial for trial in result.trials}
    # There may be no such file, and its last line may be cut short.
    with suppress(OSError, ValueError):
        for trial in map(Trial.model_validate_json, _waiting_path(path).read_bytes().splitlines()):
            trials.setdefault(trial.id, trial)
    return result.model_copy(update={"trials": list(trials.values())})


def _waiting_path(path: Path) -> Path:
    # A digest, since the result's own name may already be as long as a name can be.
    file = resolved(path)
    return file.with_name(f".qsabench-{zlib.crc32(os.fsencode(file.name)):08x}.jsonl")


def _document(result: Result, lines: Sequence[bytes]) -> bytes:
    members = [_json(key) + b":" + _json(value) for key, value in _without_trials(result).items()]
    return b'{\n%b,\n"trials":[\n%b\n]\n}\n' % (b",\n".join(members), b",\n".join(lines))


def _without_trials(result: Saved) -> dict[str, Any]:
    fields = result.model_dump(exclude={"trials", "environment"}, by_alias=True)
    return fields | {"environment": result.environment.model_dump(exclude_none=True)}


def _json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
