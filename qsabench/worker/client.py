"""The command's end of the boundary: a job's worker, which is replaced whenever it dies."""

import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from qsabench.base.errors import InputError
from qsabench.base.privacy import scrub
from qsabench.checks.failure import Failed
from qsabench.result.merge import Provenance
from qsabench.result.trial import Caution, Trial
from qsabench.result.warnings import CudaGraphsOff
from qsabench.worker.cleanup import scratch_folder
from qsabench.worker.job import Job
from qsabench.worker.process import Launch, WorkerProcess
from qsabench.worker.protocol import Arguments, Request, Value, as_annotated, decode_reply, encode_request
from qsabench.worker.requests import Opened, get_provenance, list_trials, open_job, rank_controls
from qsabench.worker.tree import Tree

# Importing torch or starting a GPU can take longer than a short --timeout, and is no trial's fault.
_SHORTEST_START_LIMIT_S = 60.0
# Nor is hashing a large capture.
_HASHING_LIMIT_S = 3600.0
_GRAPHS = "MLX_USE_CUDA_GRAPHS"


class WorthRetrying(Exception):
    """A worker was lost to something besides the given work, which the next one will avoid."""


class TracerCrashed(WorthRetrying):
    """CUPTI can crash the process or the device in the launch of a CUDA graph. The next worker uses none."""


def retried(work: Callable[[], Value]) -> Value:
    """Call `work` until no worker is lost to a cause that the next can avoid. Each retry avoids one more."""
    while True:
        with suppress(WorthRetrying):
            return work()


@dataclass(frozen=True)
class Planned:
    """A trial to measure, and the number of its case. One with an `error` is already settled."""

    case: int
    trial: Trial


class WorkerClient:
    """A job's worker, as the command sees it.

    `rankings` has the order of each `Fastest` control by its case's name, which every new worker is told.
    Clients that must agree on it share the dict.
    """

    def __init__(
        self, job: Job, launch: Launch | None = None, tree: Tree | None = None, measuring: bool = True
    ) -> None:
        self.job, self.launch = job, launch or Launch()
        self.warnings: list[Caution] = []
        self.rankings: dict[str, list[str]] = {}
        self._tree, self._measuring, self._fatal_attempts = tree, measuring, set[str]()
        self._process: WorkerProcess | None = None
        self._opened: Opened | None = None
        self._private = set[str]()
        self._ranked: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def opened(self) -> Opened:
        return self._opened or self.start()

    @property
    def is_running(self) -> bool:
        return self._process is not None and not self._process.closed

    def spawn(self) -> None:
        """Start a worker, which imports its libraries while this process does something else."""
        environment = {**self.launch.environment, **self._scratch}
        self._process = WorkerProcess(replace(self.launch, environment=environment))

    @cached_property
    def _scratch(self) -> dict[str, str]:
        """The variable for a folder in which one worker leaves to the next what it learned of a model."""
        if self.job.suite != "model":
            return {}
        weakref.finalize(self, (stack := ExitStack()).close)
        return {"QSABENCH_SCRATCH": str(stack.enter_context(scratch_folder()))}

    def start(self) -> Opened:
        """Load the target in the worker that was just spawned, or in a new one."""
        if not self.is_running:
            self.spawn()
        limit = max(self.job.settings.timeout, _SHORTEST_START_LIMIT_S)
        try:
            opened = self._ask_within(
                limit, open_job, self.job, self._tree, self._measuring, self._fatal_attempts
            )
        except Failed as failed:
            advice = f"\nIs qsabench installed for {self.launch.python}?" if self.launch.python else ""
            raise InputError(f"{self.job.target} could not be loaded. {failed}{advice}") from None
        self._opened, self._private = opened, self.job.private_texts(opened.cases)
        return opened

    def stop(self) -> None:
        self._ranked = None
        if self._process:
            self._process.close()

    def ask(
        self, request: Request[Arguments, Value], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Value:
        """What `request` returns when the worker calls it, within the trial's time limit.

        Whether the work raises, crashes the worker or hangs, this raises `Failed`.
        """
        return self._ask_within(self.job.settings.timeout, request, *args, **kwargs)

    def _ask_within(self, timeout: float, request: Callable[..., Value], *args: Any, **kwargs: Any) -> Value:
        if not self.is_running:
            self.start()
        assert self._process
        try:
            line = self._process.exchange(encode_request(request, *args, **kwargs), timeout)
        except Failed as failed:
            self.stop()
            self._avoid_cause(self._process.crashed_in_tracer)
            raise Failed(replace(failed.failure, message=self._public(failed.failure.message))) from None
        reply = decode_reply(line, self._public)
        if not reply.healthy:
            self.stop()
            self._avoid_cause(reply.lost_to_tracer)
        if reply.unserved:
            return self._ask_within(timeout, request, *args, **kwargs)
        if reply.refusal is not None:
            raise InputError(reply.refusal)
        if reply.failure:
            raise Failed(reply.failure)
        value: Value = as_annotated(request, "return", reply.value)
        return value

    def _avoid_cause(self, in_tracer: bool) -> None:
        """If the worker was lost to the tracer, or on another input than the given one, avoid that."""
        assert self._process
        if in_tracer and {**os.environ, **self.launch.environment}.get(_GRAPHS) != "0":
            self.turn_graphs_off()
            raise TracerCrashed from None
        if (name := self._process.last_attempt) and name not in self._fatal_attempts:
            self._fatal_attempts.add(name)
            raise WorthRetrying

    def settle_control(self, case: int) -> None:
        """Ask for this before a case is timed. If its control is a `Fastest`, only the first worker races."""
        if case != self._ranked:
            name = self.opened.cases[case].case
            if ranking := self.ask(rank_controls, case, self.rankings.get(name)):
                self.rankings.setdefault(name, ranking)
            self._ranked = case

    def turn_graphs_off(self) -> None:
        """Turn CUDA graphs off in every worker from now on. Their trials should carry `warnings`."""
        self.stop()
        self.launch = replace(self.launch, environment={**self.launch.environment, _GRAPHS: "0"})
        self.warnings = [CudaGraphsOff()]

    def provenance(self) -> Provenance:
        return self._ask_within(_HASHING_LIMIT_S, get_provenance)

    def all_trials(self) -> list[Planned]:
        """Every trial of the target. A case that cannot be built has one, which says why."""
        planned = []
        for case, stand_in in enumerate(self.opened.cases):
            try:
                planned += [Planned(case, trial) for trial in self.ask(list_trials, case)]
            except Failed as failed:
                planned.append(Planned(case, failed.failure.ending(stand_in)))
        return planned

    def _public(self, message: str) -> str:
        return scrub(message, self._private, {**os.environ, **self.launch.environment})
