"""A worker's state for one job: its cases, its capture, and the case that it is on."""

import gc
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from qsabench import arrays
from qsabench.base.errors import InputError, unknown
from qsabench.case.case import Candidate, Case, Entry, Fastest, Skip, resolve
from qsabench.case.tolerance import make_tolerance
from qsabench.checks.attempts import Attempts
from qsabench.checks.failure import fail, users_code
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.device import DeviceClock
from qsabench.machine.backend import active_backend, use_cpu
from qsabench.machine.install import require_backend
from qsabench.result.schema import BACKENDS
from qsabench.result.trial import Trial
from qsabench.trial.setup import Setup
from qsabench.worker.baseline import Baseline
from qsabench.worker.grid import all_points
from qsabench.worker.job import Job
from qsabench.worker.loading import load_benchmarks
from qsabench.worker.own_tree import OwnTree
from qsabench.worker.sources import Sources
from qsabench.worker.tree import Tree

if TYPE_CHECKING:
    from qsabench.capture.capture import Capture

Held = TypeVar("Held")


@dataclass
class BuiltCase:
    """Its inputs and control are made on first use, and then serve all of its trials."""

    index: int
    case: Case
    trials: list[tuple[Trial, Entry | Fastest]]
    inputs: GuardedInputs | None = None
    control: Candidate | None = None


class Session:
    """All that a worker keeps between requests. `resources` stay open for as long as an object is held."""

    def __init__(self) -> None:
        self.healthy, self.lost_to_tracer = True, False
        self.sources, self.resources = Sources(), ExitStack()
        self.attempts = Attempts()
        self.rankings: dict[int, list[str]] = {}
        self._own_tree: OwnTree | None = None
        self._built: BuiltCase | None = None
        self._held: object = None
        self._may_have_loaded = True

    def open(self, job: Job, tree: Tree | None) -> None:
        self._own_tree = OwnTree(tree) if tree else None
        require_backend()
        self.job, self._backend = job, _chosen_backend(job.params.get("backend"))
        self.sources.add_named(job.params.values())
        self.points, self.keys = all_points(load_benchmarks(job, tree), self._backend, job)
        if tree and tree.own != tree.checkout:
            self.points = [point.as_in(tree) for point in self.points]
        takers = (each.benchmark.name for each in self.points if "capture" in each.benchmark.arguments)
        self.capture_takers = list(dict.fromkeys(takers))
        self.capture = self._open_capture()
        self._baseline = Baseline()

    def build(self, index: int, fresh: bool = False) -> BuiltCase:
        self._may_have_loaded = True
        if self._built and self._built.index == index and not fresh:
            return self._built
        self._built, point = None, self.points[index]
        supplied = {"capture": self.capture, "backend": self._backend}
        arguments = {name: supplied[name] for name in point.benchmark.arguments if name in supplied}
        self._baseline.restore_for(index)
        _forget_compiled()
        arrays.seed_generators(self.job.settings.seed)
        with users_code("benchmark", (InputError,)):
            case = point.benchmark(**(arguments | point.options | point.params))
            if not isinstance(case, Case):
                raise TypeError(
                    f"{point.benchmark.name} should return a qsabench.Case, not {type(case).__name__}"
                )
            trials = point.blank_trials(case)
        if self.job.tolerance is not None:
            case = replace(case, tolerance=make_tolerance(self.job.tolerance, self.job.target))
        self._built = BuiltCase(index, case, trials)
        return self._built

    def setup(self, index: int) -> Setup:
        """The case, with its inputs made."""
        built = self.build(index)
        with users_code("set-up", (InputError,)):
            if self._backend != active_backend():
                raise Skip(f"This machine has no {self._backend} back end.")
            built.inputs = built.inputs or GuardedInputs(built.case.make_inputs())
        self.attempts.subjects |= dict.fromkeys(("control", "reference"), str(index))
        return Setup(built.case, built.inputs, self.job.settings, attempts=self.attempts)

    def control(self, index: int) -> Candidate:
        built, inputs = self.build(index), self.setup(index).inputs
        if isinstance(built.case.control, Fastest) and index in self.rankings:
            built.case.control.ranking = self.rankings[index]
        with users_code("set-up", (InputError,)):
            built.control = built.control or resolve(built.case.control, inputs.values)
        return built.control

    def sides(self, index: int, identifier: str) -> tuple[Setup, Candidate, Candidate]:
        """What the trial with this id needs: its case, the control and the candidate."""
        built = self.build(index)
        entry = next((entry for trial, entry in built.trials if trial.id == identifier), None)
        if entry is None:
            raise fail("error", "The benchmark gave other candidates when it was built again.")
        if isinstance(entry, Candidate) and entry.skip and self._backend == active_backend():
            raise fail("skipped", entry.skip)
        _forget_compiled()
        setup, control = self.setup(index), self.control(index)
        self.attempts.subjects["candidate"] = identifier
        with users_code("set-up", (InputError,)):
            return (
                setup,
                control,
                control if entry is built.case.control else setup.built(entry),
            )

    def hold(self, held: Held) -> Held:
        """Keep an object for later requests, in place of the one before and its `resources`."""
        self.resources.close()
        self._held = held
        return held

    def held(self, kind: type[Held]) -> Held:
        assert isinstance(self._held, kind)
        return self._held

    def recover(self) -> None:
        """After a failure, put the inputs back. If that fails, or the device does, the worker is spent."""
        inputs, is_spent = self._built and self._built.inputs, self._is_spent()
        try:
            for library in arrays.loaded():
                library.check_device()
            if inputs and inputs.are_changed():
                inputs.restore()
            self.healthy = not (is_spent or (inputs and inputs.spoiled))
        except Exception:
            self.healthy, self.lost_to_tracer = False, DeviceClock.is_tracing
        # A candidate may have written to arrays that the case's other functions close over.
        if not self._held:
            self._built = None

    def after(self, trial: Trial) -> Trial:
        """Clean up after `trial`."""
        if trial.failed or self._is_spent():
            self.recover()
        if self.healthy:
            gc.collect()
            for library in arrays.loaded():
                library.release_cache()
        return trial

    def check_imports(self) -> None:
        if self._own_tree:
            self._own_tree.verify(libraries=self._may_have_loaded)
        self._may_have_loaded = False

    def _is_spent(self) -> bool:
        return bool(self._built and self._built.case.fresh_process)

    def _open_capture(self) -> "Capture | None":
        job = self.job
        if not self.capture_takers:
            if job.capture not in (None, "sample") or job.tensor_names:
                raise InputError(
                    f"{job.target} uses no capture: none of its functions has a `capture` argument."
                )
            return None
        # These import MLX, which the command's own process does without.
        from qsabench.capture.load import load_capture
        from qsabench.capture.recipe import Recipe

        keys = Recipe.model_fields.keys() - self.keys
        self.keys |= keys
        settings = {key: value for key, value in job.params.items() if key in keys}
        on_gpu = None if self._backend == "cpu" else job.gpu_capture
        return load_capture(on_gpu or job.capture or "sample", job.tensor_names, **settings)


def _forget_compiled() -> None:
    for library in arrays.loaded():
        library.forget_compiled()


def _chosen_backend(wanted: object) -> str:
    """Another back end's trials can be listed anywhere, and the CPU's can be run anywhere."""
    if wanted is None:
        return active_backend()
    if wanted not in BACKENDS:
        raise unknown("backend", str(wanted), BACKENDS)
    if wanted == "cpu":
        use_cpu()
    return str(wanted)
