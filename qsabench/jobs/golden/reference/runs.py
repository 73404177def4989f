"""Putting reference records into the runs that they were made in, and refusing what is too large."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.jobs.golden.records import GoldenRecord, place
from qsabench.jobs.golden.reference import kinds


def reference_runs(records: Sequence[GoldenRecord], path: Path) -> list[list[GoldenRecord]]:
    """Each run's records, by step. A step that comes again belongs to another run of the same kind."""
    runs: dict[object, dict[int, GoldenRecord]] = defaultdict(dict)
    seen: Counter[object] = Counter()
    for record in records:
        match record.inputs:
            case kinds.EagerInputs():
                runs[record.line][0] = record
            case kinds.PrefixInputs() | kinds.CommitInputs() as inputs:
                key = _run_key(inputs)
                runs[key, seen[key, inputs.step]][inputs.step] = record
                seen[key, inputs.step] += 1
    return [_checked(steps, path) for steps in runs.values()]


def _run_key(inputs: kinds.PrefixInputs | kinds.CommitInputs) -> object:
    if isinstance(inputs, kinds.CommitInputs):
        return inputs.quantized
    return inputs.dtype, inputs.tf32, inputs.profile


def _checked(steps: dict[int, GoldenRecord], path: Path) -> list[GoldenRecord]:
    run, tokens = [steps[step] for step in sorted(steps)], 0
    for index, record in enumerate(run):
        inputs, where = record.inputs, place(path, record.line)
        if index not in steps:
            raise InputError(
                f"{where}: step {index} of the run of {record.kernel} is missing. "
                "A step needs the cache that all earlier ones leave, so keep them in the file."
            )
        if isinstance(inputs, kinds.PrefixInputs):
            for name in ("dim", "rot", "kind"):
                if getattr(inputs, name) != getattr(run[0].inputs, name):
                    raise InputError(f"{where}: {name} differs from that of step 0, on line {run[0].line}.")
            pos = max(tokens - inputs.trim, 0)
        else:
            assert isinstance(inputs, kinds.EagerInputs | kinds.CommitInputs)
            pos = inputs.pos
        tokens = pos + inputs.rows
        if tokens > kinds.MOST_TOKENS or inputs.rows * tokens > kinds.MOST_PAIRS:
            raise InputError(
                f"{where}: rows is {inputs.rows:,} at pos {pos:,}. "
                f"The limits are {kinds.MOST_TOKENS:,} tokens, and {kinds.MOST_PAIRS:,} for rows x tokens."
            )
    return run
