"""`profile`: time a model's modules in a worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qsabench.base.errors import InputError
from qsabench.base.privacy import public_path
from qsabench.checks.failure import Failed, users_code
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.progress import Progress
from qsabench.result.profile import PhaseProfile, Profile
from qsabench.result.warnings import ProfileRough
from qsabench.worker.client import WorkerClient
from qsabench.worker.job import Job
from qsabench.worker.session import Session

if TYPE_CHECKING:
    from qsabench.models.request import ModelRequest
    from qsabench.models.variant import Variant

# How far the modules' sum may be from the whole before the shares are called rough.
_ROUGH = 0.15


@dataclass
class _Subject:
    asked: "ModelRequest"
    variant: "Variant"


def load_model(session: Session) -> str:
    """Load and patch the job's model, hold it, and give its name."""
    from qsabench.models.request import ModelRequest
    from qsabench.models.variant import patched, stock

    asked = ModelRequest.of(session.job.params)
    asked.loaded.require_mlx("profiled")
    with users_code("patch", (InputError,)):
        patch = next(iter(asked.patches.values()), None)
        session.hold(_Subject(asked, patched(asked.loaded, patch) if patch else stock(asked.loaded)))
    return asked.loaded.name


def profile_case(session: Session, case: int) -> PhaseProfile:
    from qsabench.clocks.wall import WallClock
    from qsabench.models.phases import phase_of
    from qsabench.models.profile import profile_phase

    subject, sizes = session.held(_Subject), session.points[case].params
    phase = phase_of(subject.asked.loaded, sizes.get("prefill"), sizes.get("decode"), sizes.get("batch", 1))
    with users_code("model", (InputError,)):
        return profile_phase(phase, subject.variant, session.job.settings.budget, WallClock())


def write_benchmark(session: Session, path: str, folder: str) -> tuple[str, str]:
    """The whole path of the modules at `path`, and the text of a benchmark file for them."""
    from qsabench.models.one_module import benchmark_source

    sizes = [point.params for point in session.points]
    prompts = list(dict.fromkeys(each["prefill"] for each in sizes if each))
    model, decodes = session.held(_Subject).asked.loaded.model, any("decode" in each for each in sizes)
    source, revision = session.job.params["model"], session.job.params.get("revision")
    return benchmark_source(source, model, path, prompts, decodes, folder, revision)


def profile(
    job: Job, progress: Progress, emit: Path | None, module: str | None
) -> tuple[Profile, tuple[str, str] | None]:
    """The model's profile and, with `emit`, a benchmark of `module` or else of the costliest one."""
    with WorkerClient(job) as client:
        opened = client.opened
        try:
            with gpu_lock([client], progress):
                name, phases = client.ask(load_model), []
                # A misspelt path is worth hearing of before the wait.
                source = client.ask(write_benchmark, module, str(emit.parent)) if emit and module else None
                progress.begin(len(opened.cases))
                for index, case in enumerate(opened.cases):
                    progress.working_on(case.case)
                    phases.append(client.ask(profile_case, index))
                    progress.advance()
                if emit and not source:
                    source = client.ask(write_benchmark, _costliest(phases[0]), str(emit.parent))
        except Failed as failed:
            lead = "The patch skips this model: " if failed.failure.status == "skipped" else ""
            raise InputError(f"{lead}{failed}\n{failed.failure.detail or ''}".strip()) from None
    patch = next(iter(job.params.get("patch", [])), None)
    warnings = list(opened.warnings)
    for phase in phases:
        if abs(phase.modules_ms - phase.ms) > _ROUGH * phase.ms:
            warnings.append(ProfileRough(phase=phase.name, share=phase.modules_ms / phase.ms))
    found = Profile(
        model=name,
        patch=patch and public_path(patch),
        phases=phases,
        warnings=warnings,
        environment=opened.environment,
    )
    return found, source


def _costliest(phase: PhaseProfile) -> str:
    inner = [
        name
        for name, each in zip(phase.names(), phase.modules, strict=True)
        if each.gain and not each.path.endswith((".as_linear", "()"))
    ]
    if not inner:
        raise InputError("The model calls no module of its own, so there is none to write a benchmark for.")
    return inner[0]
