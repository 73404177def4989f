"""Writing a benchmark's records."""

import json
from dataclasses import dataclass
from pathlib import Path

from qsabench.base.destination import Destination, FileKind
from qsabench.base.validation import explaining
from qsabench.jobs.flags import Flags, make_job
from qsabench.jobs.golden.hashing import TrialHasher
from qsabench.jobs.golden.read import read_records
from qsabench.jobs.golden.records import FORMAT, TrialInputs, TrialOutputs
from qsabench.jobs.golden.source import NOT_RECORDED, describe_source, public_settings
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.progress import Progress
from qsabench.jobs.select import selected_trials
from qsabench.result.trial import Trial


def _holds_only_records(path: Path) -> bool:
    """Whether all of the file could be recorded again, which other text and reference records cannot."""
    file = read_records(path)
    return not file.stray_lines and all(isinstance(each.inputs, TrialInputs) for each in file.records)


GOLDEN = FileKind("only records from `golden record`", _holds_only_records)


@dataclass(frozen=True)
class Recorded:
    """How many records were written. `left_out` are the trials that failed or were skipped."""

    written: int
    left_out: list[Trial]
    device: str


def record(target: str, flags: Flags, sets: list[str], out: Path, progress: Progress) -> Recorded:
    """Write a record of each selected trial to `out`. `sets` are the --set flags as they were typed."""
    job = make_job(target, flags)
    destination = Destination(out, GOLDEN, job.inputs).check()
    lines, left_out = [], []
    with (
        explaining(f"{target} cannot be recorded"),
        TrialHasher(job, progress) as client,
        gpu_lock([client], progress),
    ):
        planned, device = selected_trials(client), client.device
        sets = public_settings(sets, job, [each.trial for each in planned])
        source = describe_source(job, flags, sets, out)
        for key in (text.partition("=")[0] for text in sets if text.endswith(NOT_RECORDED)):
            progress.say(f"{key} may be private, so it is left out. A check will need --set {key}=VALUE.")
        versions = client.opened.environment.versions
        progress.begin(len(planned))
        for each in planned:
            progress.working_on(each.trial.id)
            name, hashed = each.trial.id, client.hash(each)
            if isinstance(hashed, TrialOutputs):
                inputs = TrialInputs(format=FORMAT, kernel=name, source=source, device=device)
                fields = {"kernel": name} | hashed.model_dump() | inputs.model_dump()
                lines.append(json.dumps(fields | {"versions": versions}, separators=(",", ":")) + "\n")
            else:
                left_out.append(hashed)
            progress.advance()
    if lines:
        destination.write("".join(lines).encode())
    return Recorded(len(lines), left_out, device)
