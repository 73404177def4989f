"""A job with a worker behind it, which is replaced whenever it dies."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

from qsabench.base.errors import InputError
from qsabench.result.trial import Caution, Trial
from qsabench.runner.job import Job
from qsabench.runner.messages import PROTOCOL, Learned, Opened, Tree
from qsabench.runner.process import Launch, Worker, WorkerDied

SESSION = "qsabench.runner.worker.session:Session"
# Importing torch or starting a GPU can take longer than a short --timeout, and is no trial's fault.
_SHORTEST_START_LIMIT_S = 60.0
# Nor is hashing a large capture.
_HASHING_LIMIT_S = 3600.0
_GRAPHS = "MLX_USE_CUDA_GRAPHS"
_GRAPHS_OFF = Caution(
    code="cuda_graphs_off",
    message=f"CUPTI crashed on one of MLX's CUDA graphs, so this was measured with {_GRAPHS}=0 on both "
    "sides, where independent kernels do not overlap. --clock wall keeps the graphs.",
)


class TracerCrashed(WorkerDied):
    """CUPTI 13.0 can crash in the launch of a CUDA graph that MLX has updated, through no fault of the
    kernels. The next worker will use no graphs, so the work is worth one more try."""


@dataclass(frozen=True)
class Planned:
    """A trial to measure, and the number of its case. One with an `error` is already settled."""

    case: int
    trial: Trial

    def ended(self, death: WorkerDied) -> Trial:
        update = {"status": "error", "error": death.message, "error_detail": death.detail}
        return self.trial.model_copy(update=update)


class Bench:
    """`session` names the class that answers requests in the worker: `Session`, or a job's own subclass."""

    def __init__(
        self,
        job: Job,
        launch: Launch,
        session: str = SESSION,
        tree: Tree | None = None,
        measuring: bool = True,
    ) -> None:
        self.job, self.launch = job, launch
        self._opening = {"job": job, "session": session, "tree": tree, "measuring": measuring}
        self.warnings: list[Caution] = []
        self._worker: Worker | None = None
        self._opened: Opened | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def opened(self) -> Opened:
        return self._opened or self.start()

    def spawn(self) -> None:
        """Start a worker, which imports its libraries while this process does something else."""
        self._worker = Worker(self.launch)

    def start(self) -> Opened:
        """Load the target in the worker that was just spawned, or in a new one."""
        if self._worker is None or self._worker.closed:
            self.spawn()
        assert self._worker
        limit = max(self.job.settings.timeout, _SHORTEST_START_LIMIT_S)
        try:
            reply = self._worker.ask("open", limit, **self._opening)
        except WorkerDied as death:
            advice = f"\nIs qsabench installed for {self.launch.python}?" if self.launch.python else ""
            raise InputError(f"{self.job.target} could not be loaded. {death.message}{advice}") from None
        if reply.get("protocol") != PROTOCOL:
            raise InputError(f"{self.launch.python} has another release of qsabench. Install this one there.")
        self._opened = Opened.model_validate(reply)
        return self._opened

    def stop(self) -> None:
        if self._worker:
            self._worker.close()

    def ask(self, operation: str, **arguments: Any) -> Any:
        """Make a request of the worker's session, within the trial's time limit."""
        try:
            return self._live().ask(operation, self.job.settings.timeout, **arguments)
        except WorkerDied as death:
            if not death.traced or (os.environ | dict(self.launch.environment)).get(_GRAPHS) == "0":
                raise
            self.turn_graphs_off()
            raise TracerCrashed(death.message, death.detail) from None

    def turn_graphs_off(self) -> None:
        """For every worker from now on. Trials that they measure should carry `warnings`."""
        self.stop()
        self.launch = replace(self.launch, environment={**self.launch.environment, _GRAPHS: "0"})
        self.warnings = [_GRAPHS_OFF]

    def learned(self) -> Learned:
        return Learned.model_validate(self._live().ask("learned", _HASHING_LIMIT_S))

    def all_trials(self) -> list[Planned]:
        """Every trial of the target. A case that crashes while it is built costs only itself."""
        planned = []
        for case, stand_in in enumerate(self.opened.cases):
            try:
                planned += [
                    Planned(case, Trial.model_validate(each)) for each in self.ask("expand", case=case)
                ]
            except WorkerDied as death:
                planned.append(Planned(case, Planned(case, stand_in).ended(death)))
        return planned

    def _live(self) -> Worker:
        if self._worker is None or self._worker.closed:
            self.start()
        assert self._worker
        return self._worker
