"""The requests that every job makes. A job's own are beside it, in `jobs/`."""

import gc
import hashlib
from dataclasses import dataclass
from pathlib import Path

from qsabench.base.privacy import public_path
from qsabench.case.case import Fastest
from qsabench.clocks import clock_type
from qsabench.machine import conditions
from qsabench.machine.backend import active_backend, device_info
from qsabench.machine.environment import describe_environment
from qsabench.result.merge import Provenance
from qsabench.result.schema import ActivationRange, Environment, Inputs
from qsabench.result.trial import WHOLE_CASE, Caution, Trial
from qsabench.result.warnings import NoDeviceClock
from qsabench.trial.race import rank_options
from qsabench.trial.settings import check_usable
from qsabench.worker.job import Job
from qsabench.worker.session import Session
from qsabench.worker.tree import Tree


@dataclass(frozen=True)
class Opened:
    """A loaded target. `cases` has a stand-in trial for each case, for when it cannot be built.

    `known_keys` are those that `--set` may name, and `unused_keys` those that it named and no case takes.
    """

    environment: Environment
    gpu: str | None
    cases: list[Trial]
    known_keys: list[str]
    unused_keys: list[str]
    warnings: list[Caution]


def open_job(
    session: Session, job: Job, tree: Tree | None, measuring: bool, fatal_attempts: set[str]
) -> Opened:
    """Load the target. A job that is not `measuring` may have settings that this machine cannot serve."""
    session.attempts.fatal = frozenset(fatal_attempts)
    session.open(job, tree)
    if measuring:
        check_usable(job.settings)
    environment = describe_environment(job.file.resolve().parent if job.file else Path.cwd())
    lasting = {key: (environment.power or {}).get(key) for key in ("on_battery", "low_power_mode")}
    warnings = conditions.warnings_for(lasting)
    if environment.cuda and job.settings.clock == "auto" and (why := clock_type("device").unavailable()):
        warnings.append(NoDeviceClock(why=why))
    # Otherwise the collection after each trial would walk every module and every case of the grid.
    gc.collect()
    gc.freeze()
    return Opened(
        environment=environment,
        gpu=_gpu_id(),
        cases=[point.blank_trial(WHOLE_CASE, {}) for point in session.points],
        known_keys=sorted(session.keys),
        unused_keys=[key for key in job.params if key not in session.keys],
        warnings=warnings,
    )


def list_trials(session: Session, case: int) -> list[Trial]:
    return [trial for trial, _ in session.build(case).trials]


def rank_controls(session: Session, case: int, known: list[str] | None) -> list[str] | None:
    """Settle a `Fastest` control's ranking: the `known` one if it fits the case, else by a race."""
    control = session.build(case).case.control
    if not isinstance(control, Fastest):
        return None
    ranking = [name for name in known or [] if name in control.options]
    session.rankings[case] = ranking or rank_options(session.setup(case), control)
    return session.rankings[case]


def get_provenance(session: Session) -> Provenance:
    capture, sources = session.capture, session.sources.current()
    if capture is None:
        return Provenance(Inputs(), {}, sources, [])
    usage = capture.usage
    return Provenance(
        inputs=Inputs(
            origin=capture.recipe.origin,
            capture=public_path(capture.name),
            model=capture.recipe.model,
            sha256=capture.digest() if capture.digest else None,
            used_by=session.capture_takers,
            notes=usage.notes,
        ),
        activation_ranges={
            name: ActivationRange(shape=shape, max_abs=peak if peak < float("inf") else None)
            for name, (shape, peak) in usage.ranges.items()
        },
        sources=sources,
        warnings=list(usage.warnings.values()),
    )


def _gpu_id() -> str | None:
    """A name for the GPU in use, the same in every process."""
    card = str(device_info().get("uuid", active_backend()))
    return None if active_backend() == "cpu" else hashlib.sha256(card.encode()).hexdigest()[:12]
