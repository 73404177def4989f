"""Whether an unfinished run may be carried on."""

from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.result.read import read_result
from qsabench.result.sameness import job_changes
from qsabench.result.schema import Result
from qsabench.runner.bench import Bench, Planned
from qsabench.runner.process import WorkerDied


def check_resumable(earlier: Result, now: Result, bench: Bench, planned: list[Planned], path: Path) -> None:
    """Raise an error if the code, the inputs or the device are not those of `earlier`."""

    def refuse(what: str) -> InputError:
        return InputError(
            f"{path} cannot be resumed, because {what}. Undo that, or start afresh with another --out."
        )

    if earlier.settings is None:
        raise refuse("it does not record how it was run")
    current = bench.ask("digests", names=list(earlier.sources))
    if edited := [name for name, digest in earlier.sources.items() if current[name] != digest]:
        raise refuse(f"the code changed ({', '.join(edited[:5])})")
    if found := job_changes(earlier, now):
        raise refuse(f"this changed: {'; '.join(map(str, found[:5]))}")
    if earlier.shard != now.shard:
        raise refuse("it is another --shard")

    # A benchmark can read any file, so its inputs are known only by building them.
    hashes = {trial.id: trial.input_hash for trial in earlier.trials if trial.input_hash}
    for case, each in {each.case: each for each in planned if each.trial.id in hashes}.items():
        try:
            built = bench.ask("input_hash", case=case)
            # Inputs from an unseeded generator differ every time, and that is no change.
            if built != hashes[each.trial.id] and built == bench.ask("input_hash", case=case, fresh=True):
                raise refuse(f"the inputs of {each.trial.id} changed")
        except WorkerDied:
            raise refuse(f"the inputs of {each.trial.id} can no longer be built") from None


def latest_unfinished(folder: Path, name: str, now: Result) -> Path | None:
    """The newest unfinished result of this target and shard among those with default names."""
    for path in sorted(folder.glob("*.json"), key=lambda path: path.stat().st_mtime, reverse=True):
        if path.name.startswith(f"{name}-"):
            try:
                earlier = read_result(path)
            except InputError:
                continue
            if not earlier.complete and (earlier.selection.target, earlier.shard) == (
                now.selection.target,
                now.shard,
            ):
                return path
    return None
