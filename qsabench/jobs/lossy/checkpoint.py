"""The runs of an unfinished trial, kept in the cache folder so that an interrupt loses at most one pair."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from qsabench.base.cache import find_intact, keep
from qsabench.lossy.records import Apart, SeedPair
from qsabench.result.schema import Result
from qsabench.worker.job import Job


@dataclass
class RunsSoFar:
    """`pairs` are by trial, and `floors` by case and seed. `result` says what they were measured on."""

    result: Result = field(default_factory=Result)
    finished_trials: int = 0
    pairs: dict[str, list[SeedPair]] = field(default_factory=dict)
    floors: dict[str, dict[int, Apart | None]] = field(default_factory=dict)


class RunsFile:
    """One for each job in each working folder."""

    def __init__(self, job: Job) -> None:
        identity = to_json([str(Path.cwd()), job.model_dump(exclude={"settings": {"timeout"}})], fallback=str)
        self._name = f"loops/{hashlib.sha256(identity).hexdigest()[:20]}.json"

    def read(self) -> RunsSoFar | None:
        if path := find_intact(self._name):
            with suppress(OSError, ValidationError):
                return TypeAdapter(RunsSoFar).validate_json(path.read_bytes())
        return None

    def write(self, runs: RunsSoFar) -> bool:
        """False if the cache cannot be written."""
        old, new = find_intact(self._name), keep(self._name, to_json(runs, inf_nan_mode="null"))
        if old and new and old != new:
            old.unlink(missing_ok=True)
        return new is not None

    def remove(self) -> None:
        if path := find_intact(self._name):
            path.unlink(missing_ok=True)
