"""`doctor`: whether the back end, the clocks and the kernels work on this machine.

Each check runs in a worker, so that a crash or a hang costs one row.
"""

import platform
import sys
import time

import qsabench
from qsabench import arrays
from qsabench.base.errors import InputError
from qsabench.base.privacy import scrub
from qsabench.checks.failure import Failed
from qsabench.clocks import CLOCKS, clock_type
from qsabench.jobs.calibrate.calibrate import WORKLOAD
from qsabench.jobs.calibrate.requests import measure_floor
from qsabench.jobs.flags import Flags, make_job
from qsabench.jobs.gpu_lock import gpu_lock
from qsabench.jobs.progress import Progress
from qsabench.machine.backend import active_backend
from qsabench.result.checkup import Checkup, Finding, Kind
from qsabench.result.schema import Environment
from qsabench.worker.client import WorkerClient, retried
from qsabench.worker.protocol import Request
from qsabench.worker.session import Session

_TIMEOUT_S = 60.0


def examine(options: dict[str, object], progress: Progress) -> Checkup:
    """Check the back end, each clock and each kernel. `options` are measuring settings."""
    # A worker needs a target. This one imports no kernel, so it loads even if they do not.
    job = make_job(WORKLOAD, Flags(measure={"timeout": _TIMEOUT_S, **options}))
    with WorkerClient(job.model_copy(update={"target": "The worker"})) as client:
        try:
            opened = client.opened
        except InputError as error:
            versions = {"qsabench": qsabench.__version__, "python": platform.python_version()}
            bare = Environment(platform=platform.platform(), machine=platform.machine(), versions=versions)
            return Checkup(checks=[_public(_failure("backend", "MLX", error))], environment=bare)
        with gpu_lock([client], progress):
            checks = _check_all(client, progress)
    return Checkup(
        checks=list(map(_public, checks)),
        warnings=[*opened.warnings, *client.warnings],
        environment=opened.environment.model_copy(update={"git": None}),
    )


def _check_all(client: WorkerClient, progress: Progress) -> list[Finding]:
    def check(kind: Kind, name: str, request: Request[..., Finding], *args: object) -> Finding:
        progress.working_on(name)
        start = time.monotonic()
        try:
            found = retried(lambda: client.ask(request, *args))
        except (Failed, InputError) as error:
            found = _failure(kind, name, error)
        progress.advance()
        return found.model_copy(update={"seconds": round(time.monotonic() - start, 2)})

    try:
        kernels, unlisted = client.ask(list_kernels), []
    except (Failed, InputError) as error:
        kernels, unlisted = [], [_failure("kernel", "all", error)]
    progress.begin(1 + len(CLOCKS) + len(kernels))
    checks = [check("backend", "MLX", check_backend)]
    checks += [check("clock", name, check_clock, name) for name in CLOCKS]
    # Tracing can make a later launch crash, and that must not be held against a kernel.
    if client.opened.environment.cuda:
        client.stop()
    return checks + unlisted + [check("kernel", name, check_kernel, i) for i, name in enumerate(kernels)]


def _failure(kind: Kind, name: str, error: Exception) -> Finding:
    return Finding(kind=kind, name=name, status="failed", detail=str(error))


def _public(found: Finding) -> Finding:
    return found.model_copy(update={"detail": found.detail and scrub(found.detail)})


def check_backend(session: Session) -> Finding:
    arrays.adapter("mlx.core").check_device()
    name = active_backend()
    if sys.platform == "darwin" and name != "metal":
        return Finding(kind="backend", name="MLX", status="failed", detail="MLX finds no Apple GPU")
    return Finding(kind="backend", name="MLX", status="ok", detail=name)


def check_clock(session: Session, name: str) -> Finding:
    if why := clock_type(name).unavailable():
        # An NVIDIA GPU should have every clock.
        broken = active_backend() == "cuda"
        return Finding(kind="clock", name=name, status="failed" if broken else "skipped", detail=why)
    floor = measure_floor(session, name)
    return Finding(kind="clock", name=name, status="ok", floor_ms=floor.floor_ms, tick_ms=floor.tick_ms)


def list_kernels(session: Session) -> list[str]:
    # Imported on use, here and below, because the command's own process does without MLX.
    from qsabench.suites import kernel_checks

    return kernel_checks.kernel_names()


def check_kernel(session: Session, index: int) -> Finding:
    from qsabench.suites import kernel_checks

    return kernel_checks.check_kernel(index)
