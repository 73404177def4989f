"""Checking a file: reference records are replayed here, and a benchmark's trials in a worker."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
from qsabench.jobs.select import all_trials
from qsabench.machine.backend import active_backend, device_info, require_backend
from qsabench.result.ids import shortened
from qsabench.result.trial import WHOLE_CASE, Trial

# The reference records do not name their device.
REFERENCE_DEVICE = "an Apple GPU with tensor units (metal)"


def check(
    path: Path, progress: Progress, target: str | None = None, overrides: Flags | None = None
) -> Checked:
    """`target`, and the capture, settings and timeout in `overrides`, apply to the records of benchmarks."""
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
    for source, records in by_source.items():
        try:
            job = job_of(Source(**json.loads(source)), path, overrides or Flags(), target, progress)
            with TrialHasher(job, progress) as client, gpu_lock([client], progress):
                device = client.device
                found = _hashed(client, [record.kernel for record in records], progress)
                verdicts += [judge(*pair) for pair in zip(records, found, strict=True)]
        except InputError as error:
            raise InputError(f"{place(path, records[0].line)}: {error}") from None
    others = [each for each in dict.fromkeys(devices) if each != device]
    return Checked(sorted(verdicts, key=lambda verdict: verdict.line), file.stray_lines, device, others)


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


def _hashed(client: TrialHasher, names: Sequence[str], progress: Progress) -> Iterator[Produced]:
    planned = {each.trial.id: each for each in all_trials(client)}
    unbuilt = [each.trial for each in planned.values() if each.trial.variant == WHOLE_CASE]
    for recorded in names:
        # Older files have long ids and paths in full.
        name = recorded if recorded in planned else shortened(public_text(with_home(recorded)))
        progress.working_on(name)
        if name in planned:
            hashed = client.hash(planned[name])
            yield Produced(error=problem_of(hashed)) if isinstance(hashed, Trial) else Produced(hashed)
        elif case := next((trial for trial in unbuilt if _is_of_case(name, trial.id)), None):
            yield Produced(error=problem_of(case))
        else:
            yield Produced(error="missing: the benchmark has no such trial here.")
        progress.advance()


def _is_of_case(name: str, case_id: str) -> bool:
    """A trial's id has its case's group, and its case's parameters before its own."""
    group, _, params = case_id.partition(f"/{WHOLE_CASE}")
    return name.startswith(f"{group}/") and (params in name or params[:-1] + "," in name)
