"""Whether an unfinished run may be carried on."""

from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.checks.failure import Failed
from qsabench.checks.projection import projections
from qsabench.result.projections import output_fault
from qsabench.result.read import read_result
from qsabench.result.sameness import job_changes
from qsabench.result.schema import Result
from qsabench.result.trial import Arm, Trial
from qsabench.worker.client import Planned, WorkerClient
from qsabench.worker.session import Session


def hash_sources(session: Session, modules: list[str]) -> dict[str, str | None]:
    return session.sources.of(modules)


def hash_inputs(session: Session, case: int) -> str:
    """The hash of a case's inputs, which are built afresh."""
    session.build(case, fresh=True)
    return session.setup(case).inputs.hash


def project_control(session: Session, case: int) -> Arm | None:
    """What a result would keep of the control's outputs in a fresh build, if a second call gives the same."""
    session.build(case, fresh=True)
    setup, control = session.setup(case), session.control(case)
    side = setup.bind("control", control)
    if side.again().bits != side.kept.bits:
        return None
    return Arm(projections=projections(side.first, setup.tolerance(control, None), setup.inputs.arrays))


def check_resumable(
    earlier: Result, now: Result, client: WorkerClient, planned: list[Planned], path: Path
) -> None:
    """Raise an error if the code, the data or the device are not those of `earlier`.

    The client takes up its choices of `Fastest` controls.
    """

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

    client.rankings |= earlier.control_rankings
    # A benchmark can read any file in any way, so its data is known only by building and running each case.
    cases = {each.trial.id: each.case for each in planned}
    finished = [trial for trial in earlier.trials if trial.input_hash and trial.id in cases]
    timed_last = sorted(finished, key=lambda trial: trial.control is not None)
    for case, trial in {cases[trial.id]: trial for trial in timed_last}.items():
        try:
            if changed := _changed_data(client, case, trial):
                raise refuse(changed)
        except Failed:
            raise refuse(f"the case of {trial.id} can no longer be built") from None


def _changed_data(client: WorkerClient, case: int, trial: Trial) -> str | None:
    """What differs from a finished trial. Whatever also differs between two builds is only unseeded."""
    built = client.ask(hash_inputs, case)
    if built != trial.input_hash:
        return f"the inputs of {trial.id} changed" if built == client.ask(hash_inputs, case) else None
    if not (before := trial.control) or not before.projections:
        return None
    client.settle_control(case)
    now = client.ask(project_control, case)
    # Where a trial's states could not be compared, it has other outputs in their place.
    if not now or [x.name for x in now.projections or ()] != [x.name for x in before.projections]:
        return None
    if (fault := output_fault(before, now, one_device=True)) and now == client.ask(project_control, case):
        return f"the control of {trial.id} now gives other outputs, so data that it reads changed: {fault}"
    return None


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
