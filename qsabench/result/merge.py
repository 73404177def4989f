"""Joining the parts of one run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.result.sameness import job_changes
from qsabench.result.schema import ActivationRange, Inputs, Result
from qsabench.result.trial import Caution, Trial
from qsabench.result.warnings import OtherControl


@dataclass(frozen=True)
class Provenance:
    """What a worker has found out so far about the inputs and the code."""

    inputs: Inputs
    activation_ranges: dict[str, ActivationRange]
    sources: dict[str, str]
    warnings: list[Caution]


def combined(result: Result, more: Provenance | Result) -> Result:
    """`result` with what another worker or shard has learned."""
    notes = list(dict.fromkeys(result.inputs.notes + more.inputs.notes))
    return result.model_copy(
        update={
            "inputs": more.inputs.model_copy(update={"notes": notes}),
            "activation_ranges": result.activation_ranges | more.activation_ranges,
            # The first digest stands: an edit in the middle of a run must not look like no change.
            "sources": more.sources | result.sources,
            "warnings": list(dict.fromkeys(result.warnings + more.warnings)),
        }
    )


def edited_sources(result: Result, more: Provenance | Result) -> list[str]:
    """The modules that both have loaded, but with other code."""
    return [name for name, digest in more.sources.items() if result.sources.get(name, digest) != digest]


def merge(parts: Mapping[Path, Result]) -> tuple[Result, list[str]]:
    """The shards as one result, and the ids of the trials that none of them has."""
    (first_path, merged), *_ = parts.items()
    trials: dict[str, tuple[Trial, Path]] = {}
    for path, part in parts.items():
        if not part.planned:
            raise InputError(f"{path} does not list the trials of its run, so it cannot be merged.")
        edited = edited_sources(merged, part)
        differences = [*map(str, job_changes(merged, part)), *(f"the code of {name}" for name in edited)]
        if differences:
            raise InputError(
                f"{first_path} and {path} are not parts of one run. "
                f"They differ in {'; '.join(differences[:5])}."
            )
        for trial in part.trials:
            if trial.id in trials:
                raise InputError(
                    f"{trials[trial.id][1]} and {path} both have {trial.id}. Give each shard once."
                )
            trials[trial.id] = trial, path
        merged = _with_rankings(combined(merged, part), part)

    planned = dict.fromkeys(merged.planned)
    missing = [identifier for identifier in planned if identifier not in trials]
    ordered = [trials[identifier][0] for identifier in planned | trials if identifier in trials]
    update = {
        "trials": ordered,
        "complete": not missing,
        "shard": None,
        "command": _unsharded(merged.command),
    }
    return merged.model_copy(update=update), missing


def absent_shards(parts: Mapping[Path, Result]) -> list[str]:
    """Those of the shards 1/N to N/N that are not among `parts`."""
    shards = {part.shard for part in parts.values() if part.shard}
    counts = {count for _, count in shards}
    if len(counts) != 1:
        return []
    count = min(counts.pop(), len(next(iter(parts.values())).planned))
    given = {index for index, _ in shards}
    return [f"{index}/{next(iter(shards))[1]}" for index in range(1, count + 1) if index not in given]


def _with_rankings(merged: Result, part: Result) -> Result:
    """`merged` with the part's `Fastest` rankings, and a warning where two shards chose other controls."""
    known = merged.control_rankings
    warnings = [
        OtherControl(case=case, first=known[case][0], second=ranking[0])
        for case, ranking in part.control_rankings.items()
        if ranking and known.get(case) and known[case][0] != ranking[0]
    ]
    update = {"control_rankings": part.control_rankings | known, "warnings": merged.warnings + warnings}
    return merged.model_copy(update=update)


def _unsharded(command: list[str]) -> list[str]:
    pairs = zip(["", *command], command, strict=False)
    return [word for before, word in pairs if before != "--shard" and not word.startswith("--shard")]
