"""Saving results: whole and atomically, or a trial at a time while a run goes on."""

import json
import os
import re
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
# What a run learns as it goes. It stands before the trials, where a torn write cannot reach it.
_LEARNED = {"inputs", "activation_ranges", "sources", "warnings"}
_END = b"\n]\n}\n"
# The next trial's comma replaces the space, so a write that is cut short leaves the line before it whole.
_OPEN_END = b" " + _END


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
    end = _END if result.complete else _OPEN_END
    return _head(result) + b",".join(_line(trial, result.complete) for trial in result.trials) + end


def write_result(result: Result | Comparison, path: Path) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(to_bytes(result))


class Journal:
    """Keeps `path` a valid, incomplete result, at a cost for each trial that does not grow with the run.

    Whatever was at `path` stays there until the first trial is added.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: tuple[object, ...] = ()

    def add(self, result: Result) -> None:
        """Save the last trial of `result`, whose other trials are those of the previous call."""
        learned = result.model_dump(include=_LEARNED)
        with writing(self._path):
            # Something new is learned a few times in a run. The file may also have been removed or replaced.
            if self._written == (learned, self._identity()):
                self._append(b"," + _line(result.trials[-1], complete=False))
            else:
                write_result(result, self._path)
            self._written = (learned, self._identity())

    def _identity(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size

    def _append(self, line: bytes) -> None:
        with self._path.open("rb+", buffering=0) as file:
            offset = file.seek(-len(_OPEN_END), os.SEEK_END)
            try:
                _overwrite(file.fileno(), offset, line + _OPEN_END)
            except OSError:
                _overwrite(file.fileno(), offset, _OPEN_END)
                raise


def _overwrite(descriptor: int, offset: int, data: bytes) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        offset, data = offset + written, data[written:]
    os.ftruncate(descriptor, offset)
    os.fsync(descriptor)


def _head(result: Result) -> bytes:
    fields = result.model_dump(exclude={"trials", "environment"})
    return b"{\n" + _members(fields | _environment(result)) + b",\n" + TRIALS_OPEN


def _environment(result: Result | Comparison) -> dict[str, Any]:
    return {"environment": result.environment.model_dump(exclude_none=True)}


def _line(trial: Trial, complete: bool) -> bytes:
    fields = trial.model_dump()
    if trial.group == "mpp":
        fields |= {key: trial.params[key] for key in _TOP_LEVEL_PARAMS if key in trial.params}
    line = b"\n" + _json(fields)
    if complete or line.isascii():
        return line
    # A write that is torn inside a character would make the whole file undecodable.
    return re.sub(r"[^\0-\x7f]+", lambda match: json.dumps(match[0])[1:-1], line.decode()).encode()


def _members(fields: dict[str, Any]) -> bytes:
    return b",\n".join(_json(key) + b":" + _json(value) for key, value in fields.items())


def _json(value: object) -> bytes:
    return to_json(value, inf_nan_mode="null")
