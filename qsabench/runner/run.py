"""A whole run: plan, measure each trial in a worker, and save as it goes."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from qsabench.base.files import check_writable
from qsabench.base.privacy import public_command
from qsabench.result.merge import combined, edited_sources
from qsabench.result.read import read_result
from qsabench.result.schema import Result
from qsabench.result.trial import Caution, Trial
from qsabench.result.write import Journal, write_result
from qsabench.runner.bench import SESSION, Bench, Planned, TracerCrashed
from qsabench.runner.destination import check_out
from qsabench.runner.gpu_turn import gpu_turn
from qsabench.runner.job import Job
from qsabench.runner.messages import Measured
from qsabench.runner.process import Launch, WorkerDied
from qsabench.runner.progress import Progress
from qsabench.runner.resume import check_resumable, latest_unfinished
from qsabench.runner.select import in_shard, selected_trials

RESULTS_FOLDER = Path("results")


class Run:
    """After an interruption, `saved` trials are in `path`.

    Another job that saves and resumes trials, as tuning does, overrides `session` and the public steps.
    """

    session = SESSION

    def __init__(
        self,
        job: Job,
        out: Path | None = None,
        shard: tuple[int, int] | None = None,
        resume: bool = False,
        command: Sequence[str] = (),
        progress: Progress | None = None,
    ) -> None:
        self._job, self._out, self._shard, self._resume, self._command = job, out, shard, resume, command
        self._progress = progress or Progress()
        self.path = out or _new_path(job.name, shard)
        self.saved = 0

    def execute(self) -> Result:
        if self._out:
            check_out(self._out, self._job)
        bench = Bench(self._job, Launch(show_output=self._progress.say), self.session)
        with bench, gpu_turn([bench], self._progress):
            planned = self.plan(bench)
            result = self._resumed(self.new_result(bench, planned), bench, planned)
            check_writable(self.path)
            result = self.measure_all(result, bench, in_shard(planned, self._shard))
        write_result(result, self.path)
        return result

    def plan(self, bench: Bench) -> list[Planned]:
        return selected_trials(bench)

    def measure(self, each: Planned, bench: Bench, result: Result) -> tuple[Trial, Result]:
        """The finished trial, and `result` with what was learned on the way."""
        if each.trial.error:
            return each.trial, result
        try:
            measured = Measured.model_validate(bench.ask("measure", case=each.case, trial=each.trial))
        except TracerCrashed:
            return self.measure(each, bench, result)
        except WorkerDied as death:
            return each.ended(death), result
        if not measured.healthy:
            bench.stop()
        warnings = measured.trial.warnings + bench.warnings
        if edited := edited_sources(result, measured.learned):
            message = (
                f"The code changed during the run ({', '.join(edited[:5])}), and a new worker loaded it, so "
                "earlier trials measured other code. Run again."
            )
            warnings.append(Caution(code="code_changed", message=message))
        return measured.trial.model_copy(update={"warnings": warnings}), combined(result, measured.learned)

    def is_out_of_time(self) -> bool:
        return False

    def new_result(self, bench: Bench, planned: list[Planned]) -> Result:
        job, learned = self._job, bench.learned()
        result = Result(
            complete=False,
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            command=public_command(self._command),
            scope=_scope(job.description, learned.inputs.origin),
            selection=job.selection,
            seed=job.settings.seed,
            settings=job.settings,
            shard=self._shard,
            planned=[each.trial.id for each in planned],
            environment=bench.opened.environment,
            warnings=bench.opened.warnings,
        )
        return combined(result, learned)

    def _resumed(self, result: Result, bench: Bench, planned: list[Planned]) -> Result:
        if not self._resume:
            return result
        self.path = self._out or latest_unfinished(RESULTS_FOLDER, self._job.name, result) or self.path
        if not self.path.exists() or not self.path.stat().st_size:
            self._progress.say("There is nothing to resume, so the run starts from its beginning.")
            return result
        earlier = read_result(self.path)
        check_resumable(earlier, result, bench, planned, self.path)
        self.saved = len(earlier.trials)
        self._progress.say(f"Resuming {self.path} after {self.saved} finished trials.")
        return combined(earlier, result).model_copy(update={"complete": False})

    def measure_all(self, result: Result, bench: Bench, planned: list[Planned]) -> Result:
        for warning in result.warnings:
            self._progress.warn(warning.message)
        trials = list(result.trials)
        finished, journal = {trial.id for trial in trials}, Journal(self.path)
        result = result.model_copy(update={"trials": trials})
        self._progress.begin(len(planned), len(finished))
        for each in planned:
            if each.trial.id not in finished and not self.is_out_of_time():
                self._progress.working_on(each.trial.id)
                trial, result = self.measure(each, bench, result)
                trials.append(trial)
                journal.add(result)
                self.saved = len(trials)
                self._progress.advance()
        place = {identifier: index for index, identifier in enumerate(result.planned)}
        trials.sort(key=lambda trial: place.get(trial.id, len(place)))
        return result.model_copy(update={"complete": len(trials) >= len(planned)})


def _new_path(name: str, shard: tuple[int, int] | None) -> Path:
    part = f"-{shard[0]}of{shard[1]}" if shard else ""
    # The random end keeps apart two runs that start in the same second.
    return RESULTS_FOLDER / f"{name}{part}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}.json"


def _scope(description: str, origin: str | None) -> str:
    inputs = {"real": "Saved activations", "synthetic": "Synthetic activations"}.get(
        origin or "", "Given inputs"
    )
    method = f"{inputs}, counterbalanced warmed calls with their layout and decoding. Operator evidence only."
    return f"{description.rstrip('.')}. {method}" if description else method
