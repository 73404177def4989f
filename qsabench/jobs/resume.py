"""Whether an unfinished run may be carried on."""

from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.checks.failure import Failed
from qsabench.result.read import read_result
from qsabench.result.sameness import job_changes
from qsabench.result.schema import Result
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.session import Session


def hash_sources(session: Session, modules: list[str]) -> dict[str, str | None]:
    return session.sources.of(modules)


def hash_inputs(session: Session, case: int) -> str:
    """The hash of a case's inputs, which are built afresh."""
    session.build(case, fresh=True)
    return session.setup(case).inputs.hash


def check_resumable(
    earlier: Result, now: Result, client: WorkerClient, planned: list[Planned], path: Path
) -> None:
    """Raise an error if the code, the inputs or the device are not those of `earlier`."""

    def refuse(what: str) -> InputError:
        return InputError(
            f"{path} cannot be resumed, because {what}. Undo that, or start afresh with another --out."
        )

    if earlier.settings is None:
        raise refuse("it does not record how it was run")
    current = client.ask(hash_sources, list(earlier.sources))
    # A module that was generated while a trial ran cannot be found again, and that is no change.
    if edited := [name for name, digest in earlier.sources.items() if current[name] not in (digest, None)]:
        raise refuse(f"the code changed ({', '.join(edited[:5])})")
    if found := job_changes(earlier, now):
        raise refuse(f"this changed: {'; '.join(map(str, found[:5]))}")
    if earlier.shard != now.shard:
        raise refuse("it is another --shard")

    # A benchmark can read any file, so its inputs are known only by building them.
    hashes = {trial.id: trial.input_hash for trial in earlier.trials if trial.input_hash}
    for case, each in {each.case: each for each in planned if each.trial.id in hashes}.items():
        try:
            built = client.ask(hash_inputs, case)
            # Inputs from an unseeded generator differ every time, and that is no change.
            if built != hashes[each.trial.id] and built == client.ask(hash_inputs, case):
                raise refuse(f"the inputs of {each.trial.id} changed")
        except Failed:
            raise refuse(f"the inputs of {each.trial.id} can no longer be built") from None


def latest_unfinished(folder: Path, name: str, now: Result) -> Path | None:
    """Among the results with default names, the newest unfinished one of this job.

    Failing that, the newest of this target and shard, whose refusal then says what has changed.
    """
    nearest = None
    paths = [path for path in folder.glob("*.json") if path.name.startswith(f"{name}-") and path.is_file()]
    for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            earlier = read_result(path)
        except InputError:
            continue
        if earlier.complete or (earlier.selection.target, earlier.shard) != (now.selection.target, now.shard):
            continue
        if not job_changes(earlier, now):
            return path
        nearest = nearest or path
    return nearest
