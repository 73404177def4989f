"""Measuring each setting's quality, and for a loop its speed from the same runs."""

import time
from contextlib import suppress

from qsabench.base.errors import InputError
from qsabench.case.tolerance import make_tolerance
from qsabench.checks.failure import Failed
from qsabench.jobs.journal import Journal
from qsabench.jobs.lossy.checkpoint import RunsFile, RunsSoFar
from qsabench.jobs.lossy.plan import QualityPlan, order_of
from qsabench.jobs.lossy.requests import ModuleFindings, continue_search, open_setting, run_pair, start_search
from qsabench.jobs.lossy.summary import summed_up
from qsabench.jobs.lossy.verdict import failure_of, with_errors, with_times
from qsabench.jobs.resume import check_resumable
from qsabench.jobs.run import measure_planned
from qsabench.jobs.select import selected_trials
from qsabench.lossy.records import SeedPair
from qsabench.result.merge import Provenance, combined
from qsabench.result.quality import Quality, with_quality
from qsabench.result.schema import Result
from qsabench.result.trial import Trial
from qsabench.result.warnings import NotRanked
from qsabench.worker.client import Planned

# A loop that is short enough for more blocks than its seeds need gets at most so many.
_MOST_BLOCKS = 32
# A pair that took less is quicker to run again than to save.
_WORTH_SAVING_S = 0.2
_NO_MODULE = "It changes only the model as a whole, or something outside it."
# A wrong answer is never shown as faster.
_UNTIMED = dict.fromkeys(("verdict", "speedup", "speedup_ci"))


def run_lossy(journal: Journal) -> Result:
    job = LossyJob(journal)
    try:
        return job.run()
    except KeyboardInterrupt:
        if job.has_saved and not journal.saved:
            journal.progress.say("Stopped. Add --resume to go on from the runs that have finished.")
        raise


class LossyJob:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._client, job = journal, journal.client, journal.job
        self._plan, self._settings = QualityPlan(**job.params["quality"]), job.settings
        self._is_loop, self._file, self._runs = "loop" in job.params, RunsFile(job), RunsSoFar()
        self._pair_seconds: list[float] = []
        self.has_saved = False

    def run(self) -> Result:
        journal = self._journal
        with journal.running():
            self._begin(selected_trials(self._client))
            for each in journal.pending():
                trial, provenance = self._measure(each)
                journal.add(trial, provenance)
                self._runs.pairs.pop(trial.id, None)
                self._save(trial, provenance)
                if trial.failed or not self._is_loop:
                    self._client.stop()
        result = journal.finish()
        self._file.remove()
        return result

    def _begin(self, planned: list[Planned]) -> None:
        journal = self._journal
        earlier = self._file.read() if journal.resume else None
        if earlier and not earlier.finished_trials:
            # That run had written no result yet.
            journal.resume = False
        journal.begin(planned)
        if earlier:
            try:
                check_resumable(earlier.result, journal.result, self._client, planned, journal.path)
            except InputError:
                journal.progress.say("Something has changed, so the unfinished trial starts afresh.")
                return
            self._runs = earlier
            if count := sum(map(len, earlier.pairs.values())):
                journal.progress.say(f"Resuming after {2 * count} finished runs of the unfinished trial.")

    def _measure(self, planned: Planned) -> tuple[Trial, Provenance | None]:
        trial, provenance = planned.trial, None
        if not self._is_loop or trial.error:
            # A phase is short, and is timed as any other trial is.
            trial, provenance = measure_planned(self._client, planned)
            if trial.status not in ("ok", "mismatch"):
                return trial, provenance
        try:
            input_hash = self._client.ask(open_setting, planned.case, planned.trial)
            if self._is_loop:
                trial = trial.model_copy(update={"status": "ok", "input_hash": input_hash, **self._limits()})
            trial = self._judged(trial, self._pairs(trial))
        except Failed as failed:
            trial = failed.failure.ending(trial.model_copy(update=_UNTIMED))
        if self._client.is_running:
            with suppress(Failed):
                provenance = self._client.provenance()
        return trial, provenance

    def _limits(self) -> dict[str, object]:
        table = self._journal.job.tolerance
        return {"limits": make_tolerance(table, "--tolerance").limits() if table else None}

    def _pairs(self, trial: Trial) -> list[SeedPair]:
        pairs = self._runs.pairs.setdefault(trial.id, [])
        floors, began = self._runs.floors.setdefault(trial.case, {}), time.monotonic()
        while self._wants_more(len(pairs), time.monotonic() - began):
            seed, start = self._plan.seed_of(len(pairs), self._settings), time.monotonic()
            self._show(f"{trial.id}, seed {seed}", self._seconds_left(len(pairs)))
            with_floor = seed not in floors
            pairs.append(self._client.ask(run_pair, seed, order_of(len(pairs), self._settings), with_floor))
            floors.setdefault(seed, pairs[-1].floor)
            seconds = time.monotonic() - start
            self._pair_seconds.append(seconds * (2 / 3 if with_floor else 1))
            if seconds > _WORTH_SAVING_S:
                self._save(trial, self._client.provenance())
        return pairs

    def _needed(self) -> int:
        if not self._is_loop:
            return self._plan.seeds
        return max(self._plan.fewest_pairs, 2 * (self._settings.blocks or 0))

    def _wants_more(self, done: int, seconds: float) -> bool:
        if done < self._needed() or not self._is_loop:
            return done < self._needed()
        if done % 2:
            return True
        if self._settings.blocks or done >= 2 * _MOST_BLOCKS or not self._pair_seconds:
            return False
        return (
            max(seconds, done * self._pair_seconds[-1]) + 2 * self._pair_seconds[-1] < self._settings.budget
        )

    def _judged(self, trial: Trial, pairs: list[SeedPair]) -> Trial:
        floors = [each for each in self._runs.floors[trial.case].values() if each]
        quality = summed_up(pairs[: self._plan.seeds], floors)
        must_be_within = not self._plan.lossy and not self._journal.job.tolerance
        failure, trial = failure_of(pairs, quality, must_be_within), with_errors(trial, pairs, quality)
        if failure and failure.status == "invalid":
            return failure.ending(trial)
        if failure:
            trial = failure.ending(trial.model_copy(update=_UNTIMED))
        elif self._is_loop:
            trial = with_times(trial, pairs, self._settings.threshold)
        if self._plan.by_module:
            try:
                quality, why = self._with_modules(quality), _NO_MODULE
            except Failed as failed:
                why = f"With only some of them patched: {failed}"
            if not quality.by_module:
                trial = trial.warned([NotRanked(why=why)])
        return with_quality(trial, quality)

    def _with_modules(self, quality: Quality) -> Quality:
        self._client.ask(start_search, self._plan)
        began = time.monotonic()
        while not isinstance(stage := self._client.ask(continue_search), ModuleFindings):
            if not stage.done:
                began = time.monotonic()
            left = (time.monotonic() - began) * (stage.total / stage.done - 1) if stage.done else None
            self._show(stage.what, left, "this search")
        return quality.model_copy(update={"by_module": stage.by_module, "spared": stage.spared})

    def _seconds_left(self, done: int) -> float | None:
        """Of the pairs that this trial and the later ones need."""
        if not self._pair_seconds or not self._is_loop:
            return None
        pairs = max(self._needed() - done, 1) + self._needed() * (self._journal.remaining() - 1)
        floors = self._plan.seeds - max(map(len, self._runs.floors.values()))
        return (pairs + floors / 2) * sum(self._pair_seconds) / len(self._pair_seconds)

    def _show(self, what: str, seconds: float | None, of: str = "") -> None:
        if seconds is not None:
            left = f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.0f} s"
            what = f"{left} left{f' of {of}' if of else ''}: {what}"
        self._journal.progress.working_on(what)

    def _save(self, trial: Trial, provenance: Provenance | None) -> None:
        journal = self._journal
        result = combined(journal.result, provenance) if provenance else journal.result
        stub = Trial(**trial.model_dump(include={"id", "group", "variant", "status", "input_hash"}))
        self._runs.result = result.model_copy(update={"trials": [stub]})
        self._runs.finished_trials = len(journal.trials)
        self.has_saved = self._file.write(self._runs)
