"""Checking a file: reference records are replayed here, and a benchmark's trials in a worker."""

import json
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.privacy import public_text
from qsabench.jobs.flags import Flags
from qsabench.jobs.golden.hashing import TrialHasher, problem_of
from qsabench.jobs.golden.read import read_records
from qsabench.jobs.golden.records import GoldenRecord, Produced, Source, TrialInputs, place
from qsabench.jobs.golden.reference.runs import reference_runs
from qsabench.jobs.golden.source import job_of, with_home
from qsabench.jobs.golden.verdict import Checked, RecordVerdict, judge
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.progress import Progress
from qsabench.jobs.select import all_trials, is_selected
from qsabench.machine.backend import active_backend, device_info
from qsabench.machine.install import require_backend
from qsabench.result.ids import shortened
from qsabench.result.trial import WHOLE_CASE, Trial
from qsabench.worker.client import Planned

# The reference records do not name their device.
REFERENCE_DEVICE = "an Apple GPU with tensor units (metal)"


def check(
    path: Path, progress: Progress, target: str | None = None, overrides: Flags | None = None
) -> Checked:
    """Compute each record at `path` again. `target` and `overrides` replace what a benchmark's recorded."""
    file = read_records(path)
    runs = reference_runs(file.records, path)
    by_source: dict[str, list[GoldenRecord]] = defaultdict(list)
    devices = [REFERENCE_DEVICE] if runs else []
    for record in file.records:
        if isinstance(record.inputs, TrialInputs):
            by_source[json.dumps(record.inputs.source.model_dump())].append(record)
            devices.append(record.inputs.device)

    progress.begin(len(file.records))
    verdicts, device = _replayed(runs, progress) if runs else ([], "")
    offered: dict[str, Planned] = {}
    for source, records in by_source.items():
        try:
            job = job_of(Source(**json.loads(source)), path, overrides or Flags(), target, progress)
            with TrialHasher(job, progress) as client, gpu_lock([client], progress):
                device, planned = client.device, {each.trial.id: each for each in all_trials(client)}
                offered |= {name: each for name, each in planned.items() if _is_offered(client, each.trial)}
                found = (_hashed(client, planned, record.kernel, progress) for record in records)
                verdicts += [judge(*pair) for pair in zip(records, found, strict=True)]
        except InputError as error:
            raise InputError(f"{place(path, records[0].line)}: {error}") from None
    others = [each for each in dict.fromkeys(devices) if each != device]
    recorded = {_id_in(offered, record.kernel) for record in file.records}
    unrecorded = [name for name in offered if name not in recorded]
    return Checked(sorted(verdicts, key=lambda each: each.line), file.stray_lines, device, others, unrecorded)


def _replayed(runs: Sequence[Sequence[GoldenRecord]], progress: Progress) -> tuple[list[RecordVerdict], str]:
    require_backend()
    from qsabench.jobs.golden.reference.replay import replay_run

    verdicts = []
    for run in runs:
        progress.working_on(run[0].kernel)
        for pair in zip(run, replay_run([record.inputs for record in run]), strict=True):
            verdicts.append(judge(*pair))
            progress.advance()
    return verdicts, f"{device_info()['device_name']} ({active_backend()})"


def _hashed(client: TrialHasher, planned: dict[str, Planned], recorded: str, progress: Progress) -> Produced:
    name = _id_in(planned, recorded)
    progress.working_on(name)
    progress.advance()
    if name in planned:
        hashed = client.hash(planned[name])
        return Produced(error=problem_of(hashed)) if isinstance(hashed, Trial) else Produced(hashed)
    unbuilt = (each.trial for each in planned.values() if each.trial.variant == WHOLE_CASE)
    case = next((trial for trial in unbuilt if _is_of_case(name, trial.id)), None)
    return Produced(error=problem_of(case) if case else "missing: the benchmark has no such trial here.")


def _id_in(ids: Container[str], recorded: str) -> str:
    """A record's trial id as it is today. Older files have long ids and paths in full."""
    return recorded if recorded in ids else shortened(public_text(with_home(recorded)))


def _is_offered(client: TrialHasher, trial: Trial) -> bool:
    """Whether `golden record` would try the trial, given the records' target and settings."""
    return not trial.error and is_selected(client.job, trial, client.opened.unused_keys)


def _is_of_case(name: str, case_id: str) -> bool:
    """Whether a trial's id has this case's group, and its parameters before the trial's own."""
    group, _, params = case_id.partition(f"/{WHOLE_CASE}")
    return name.startswith(f"{group}/") and (params in name or params[:-1] + "," in name)
