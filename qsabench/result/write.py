"""Saving results: whole and atomically, or a trial at a time while a run goes on."""

import os
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from qsabench.base.files import replacing, writing
from qsabench.result.comparison import Comparison
from qsabench.result.schema import Result
from qsabench.result.trial import Trial

TRIALS_OPEN = b'"trials":['
# In files without a `format` these stand beside `group`, where scripts written for those look for them.
_TOP_LEVEL_PARAMS = ("operator", "tile", "simdgroups", "walk")
# What a run learns as it goes. It stands after the trials, where it can be rewritten.
_GROWING = {"inputs", "activation_ranges", "sources", "warnings"}


def to_bytes(result: Result | Comparison) -> bytes:
    """JSON. A result has one trial a line."""
    if isinstance(result, Comparison):
        return (
            to_json(
                result.model_dump(exclude={"environment"}) | _environment(result),
                indent=1,
                inf_nan_mode="null",
            )
            + b"\n"
        )
    return _head(result) + b",".join(_line(trial) for trial in result.trials) + _tail(result)


def write_result(result: Result | Comparison, path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(to_bytes(result))


class Journal:
    """Keeps `path` a valid, incomplete result, at a cost for each trial that does not grow with the run.

    Whatever was at `path` stays there until the first trial is added.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._end_of_trials: int | None = None
        self._tail = b""

    def add(self, result: Result) -> None:
        """Save the last trial of `result`, which is otherwise as it was at the previous call."""
        tail = _tail(result)
        if self._end_of_trials is None:
            write_result(result, self._path)
            self._end_of_trials = self._path.stat().st_size - len(tail)
        else:
            line = b"," + _line(result.trials[-1])
            with writing(self._path), self._path.open("rb+", buffering=0) as file:
                try:
                    _overwrite(file.fileno(), self._end_of_trials, line + tail)
                except BaseException:
                    _overwrite(file.fileno(), self._end_of_trials, self._tail)
                    raise
            self._end_of_trials += len(line)
        self._tail = tail


def _overwrite(descriptor: int, offset: int, data: bytes) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        offset, data = offset + written, data[written:]
    os.ftruncate(descriptor, offset)
    os.fsync(descriptor)


def _head(result: Result) -> bytes:
    fields = result.model_dump(exclude={"trials", "environment", *_GROWING})
    return b"{\n" + _members(fields | _environment(result)) + b",\n" + TRIALS_OPEN


def _environment(result: Result | Comparison) -> dict[str, Any]:
    return {"environment": result.environment.model_dump(exclude_none=True)}


def _line(trial: Trial) -> bytes:
    fields = trial.model_dump()
    if trial.group == "mpp":
        fields |= {key: trial.params[key] for key in _TOP_LEVEL_PARAMS if key in trial.params}
    return b"\n" + _json(fields)


def _tail(result: Result) -> bytes:
    return b"\n],\n" + _members(result.model_dump(include=_GROWING)) + b"\n}\n"


def _members(fields: dict[str, Any]) -> bytes:
    return b",\n".join(_json(key) + b":" + _json(value) for key, value in fields.items())


def _json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
