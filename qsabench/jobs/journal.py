"""Saving a job's trials as they finish, and resuming after an interruption."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from qsabench.base.destination import Destination
from qsabench.base.errors import InputError
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.peaks import remembered_peaks
from qsabench.jobs.progress import Progress
from qsabench.jobs.resume import check_resumable, latest_unfinished
from qsabench.jobs.select import in_shard
from qsabench.result.kinds import RESULT
from qsabench.result.merge import Provenance, combined, edited_sources
from qsabench.result.read import read_result
from qsabench.result.schema import Inputs, Result
from qsabench.result.trial import Trial
from qsabench.result.warnings import CodeChanged
from qsabench.result.write import GrowingFile, with_waiting_trials
from qsabench.stats.estimate import METHOD
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.job import Job
from qsabench.worker.process import Launch

RESULTS_FOLDER = Path("results")


class Journal:
    """A job's worker and its result, which is saved as it grows.

    Use `client` inside `running`: call `begin`, then `add` a trial for each of `pending`, then `finish`.
    Whatever was at `path` stays there until the first trial is added.
    """

    def __init__(
        self,
        job: Job,
        out: Path | None = None,
        shard: tuple[int, int] | None = None,
        resume: bool = False,
        command: Sequence[str] = (),
        progress: Progress | None = None,
    ) -> None:
        self.job, self.shard, self.resume, self.progress = job, shard, resume, progress or Progress()
        self._destination = Destination(out or _new_path(job.name, shard), RESULT, job.inputs)
        self.result, self.trials = Result(), list[Trial]()
        self._out, self._command, self._groups = out, command, set[str]()
        self._file, self._planned = GrowingFile(self._destination), list[Planned]()
        launch = Launch(show_output=self.progress.say, while_waiting=lambda: self._file.save_if_due())
        self.client = WorkerClient(job, launch)

    @property
    def path(self) -> Path:
        return self._destination.path

    @property
    def saved(self) -> int:
        """How many finished trials are in `path`."""
        return self._file.saved

    @contextmanager
    def running(self) -> Iterator[WorkerClient]:
        if self._out:
            self._destination.check()
        try:
            with self.client, gpu_lock([self.client], self.progress):
                yield self.client
        except BaseException:
            with suppress(InputError):
                self._file.save()
            raise

    def begin(self, planned: list[Planned], **extra: object) -> None:
        """Start a result with the `extra` fields, or take up the one to resume."""
        self._groups = {each.trial.group for each in planned}
        self.result = self._new_result(planned).model_copy(update=extra)
        if self.resume:
            self._take_up(planned)
        if not self._out:
            self._destination.check()
        self._file, self._planned = GrowingFile(self._destination, self.trials), in_shard(planned, self.shard)
        for warning in self.result.warnings:
            self.progress.warn(warning.message)

    def pending(self) -> Iterator[Planned]:
        finished = {trial.id for trial in self.trials}
        self.progress.begin(len(self._planned), len(finished))
        for each in self._planned:
            if each.trial.id not in finished:
                self.progress.working_on(each.trial.id)
                yield each

    def remaining(self) -> int:
        return len(self._planned) - len(self.trials)

    def add(self, trial: Trial, provenance: Provenance | None = None) -> None:
        if provenance:
            provenance = _of_groups(provenance, self._groups)
            if edited := edited_sources(self.result, provenance):
                trial = trial.warned([CodeChanged(modules=edited)])
            self.result = combined(self.result, provenance)
        self.result = self.result.model_copy(update={"control_rankings": dict(self.client.rankings)})
        self.trials.append(trial)
        self._file.add(self.result, trial)
        self.progress.advance()

    def finish(self) -> Result:
        """Save `trials` in the planned order."""
        place = {identifier: index for index, identifier in enumerate(self.result.planned)}
        trials = sorted(self.trials, key=lambda trial: place.get(trial.id, len(place)))
        result = self.result.model_copy(update={"trials": trials, "complete": self.remaining() <= 0})
        self._file.finish(result)
        return result

    def _new_result(self, planned: list[Planned]) -> Result:
        job, provenance = self.job, _of_groups(self.client.provenance(), self._groups)
        result = Result(
            complete=False,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            command=list(self._command),
            scope=_scope(job, provenance.inputs),
            selection=job.selection([each.trial for each in planned]),
            seed=job.settings.seed,
            settings=job.settings,
            method=METHOD,
            shard=self.shard,
            planned=[each.trial.id for each in planned],
            environment=self.client.opened.environment,
            peaks=remembered_peaks(self.client.opened.environment),
            warnings=self.client.opened.warnings,
        )
        return combined(result, provenance)

    def _take_up(self, planned: list[Planned]) -> None:
        if not self._out and (latest := latest_unfinished(RESULTS_FOLDER, self.job.name, self.result)):
            self._destination = Destination(latest, RESULT)
        if not self.path.exists() or not self.path.stat().st_size:
            self.progress.say("There is nothing to resume, so the run starts from its beginning.")
            return
        earlier = with_waiting_trials(read_result(self.path), self.path)
        check_resumable(earlier, self.result, self.client, planned, self.path)
        self.progress.say(f"Resuming {self.path} after {len(earlier.trials)} finished trials.")
        self.trials = list(earlier.trials)
        self.result = combined(earlier, self.result).model_copy(update={"complete": False, "trials": []})


def _of_groups(provenance: Provenance, groups: set[str]) -> Provenance:
    """`provenance` for the benchmarks `groups`. The capture counts only for those that take it."""
    takers = [name for name in provenance.inputs.used_by or () if name in groups]
    if not takers:
        return Provenance(Inputs(), {}, provenance.sources, [])
    used_by = None if len(takers) == len(groups) else takers
    return replace(provenance, inputs=provenance.inputs.model_copy(update={"used_by": used_by}))


def _new_path(name: str, shard: tuple[int, int] | None) -> Path:
    part = f"-{shard[0]}of{shard[1]}" if shard else ""
    # The random end keeps apart two runs that start in the same second.
    return RESULTS_FOLDER / f"{name}{part}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}.json"


def _scope(job: Job, inputs: Inputs) -> str:
    given = "Given inputs"
    if inputs.capture and not inputs.used_by:
        given = "Synthetic activations" if inputs.origin == "synthetic" else "Saved activations"
    method = f"{given}, counterbalanced warmed calls with their layout and decoding."
    if job.suite != "model":
        method += " Operator evidence only."
    return f"{job.description.rstrip('.')}. {method}" if job.description else method
