"""A worker's state for one job: its benchmarks, its capture, and the case that it is on."""

import gc
import hashlib
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.base.errors import InputError, describe, unknown
from qsabench.base.privacy import public_path, scrub
from qsabench.capture.capture import SAMPLE, Capture
from qsabench.capture.load import load_capture
from qsabench.capture.recipe import Recipe
from qsabench.case.benchmark import Benchmark
from qsabench.case.case import Candidate, Case, Entry, Skip, resolve
from qsabench.machine.backend import active_backend
from qsabench.result import schema
from qsabench.result.ids import trial_id
from qsabench.result.trial import WHOLE_CASE, Caution, Trial
from qsabench.runner.job import Job
from qsabench.runner.messages import PROTOCOL, Learned, Measured, Opened
from qsabench.runner.scenario import make_tolerance
from qsabench.runner.worker.grid import Point, TooManyCases, plain, points_of
from qsabench.runner.worker.sources import Sources
from qsabench.runner.worker.target import load_benchmarks, seed_generators
from qsabench.timing import conditions, cupti
from qsabench.timing.arms import Failure, locate, users_code
from qsabench.timing.environment import describe_environment
from qsabench.timing.inputs import Inputs
from qsabench.timing.plan import check_settings
from qsabench.timing.trial import run_trial


@dataclass
class Built:
    """A case. Its inputs and control are made on first use, and then serve all of its trials."""

    index: int
    case: Case
    trials: list[tuple[Trial, Entry]]

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.case.make_inputs())

    @cached_property
    def control(self) -> Candidate:
        return resolve(self.case.control, self.inputs.values)


class Session:
    """Its methods are the requests that the command can make."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._backend = _chosen_backend(job.params.get("backend"))
        self._points: list[Point] = []
        self._keys = {"backend"}
        for benchmark in self.benchmarks():
            try:
                points, keys = points_of(benchmark, self._backend, job.params)
            except TooManyCases:
                raise self._too_many() from None
            except Exception as error:
                raise InputError(
                    f"{job.target}: the grid of {benchmark.name} raised {describe(error)}"
                ) from None
            self._points += points
            self._keys |= keys
        self._capture = self._open_capture()
        self._sources = Sources()
        self._built: Built | None = None

    def benchmarks(self) -> list[Benchmark]:
        return load_benchmarks(self.job)

    def opened(self, measuring: bool) -> Opened:
        if measuring:
            check_settings(self.job.settings)
        if len(self._points) > schema.MOST_TRIALS:
            raise self._too_many()
        environment = describe_environment(self.job.file.resolve().parent if self.job.file else Path.cwd())
        lasting = {key: (environment.power or {}).get(key) for key in ("on_battery", "low_power_mode")}
        warnings = conditions.warnings_for(lasting)
        if environment.cuda and self.job.settings.clock == "auto" and (reason := cupti.unavailable()):
            warnings.append(Caution(code="no_device_clock", message=f"No device clock: {reason}."))
        # Otherwise the collection after each trial would walk every module and every case of the grid.
        gc.collect()
        gc.freeze()
        card = str(mx.device_info().get("uuid", active_backend()))
        return Opened(
            protocol=PROTOCOL,
            environment=environment,
            gpu=None if active_backend() == "cpu" else hashlib.sha256(card.encode()).hexdigest()[:12],
            cases=[_blank(point, WHOLE_CASE, {}) for point in self._points],
            known_keys=sorted(self._keys),
            unused_keys=[key for key in self.job.params if key not in self._keys],
            warnings=warnings,
        )

    def expand(self, case: int) -> list[Trial]:
        """A case's trials, not measured yet, or one that says why the case cannot be built."""
        try:
            return [trial for trial, _ in self.build(case).trials]
        except Failure as failure:
            return [failure.ending(_blank(self._points[case], WHOLE_CASE, {}))]

    def measure(self, case: int, trial: dict[str, Any]) -> Measured:
        blank = Trial.model_validate(trial)
        try:
            built, candidate = self.set_up(case, blank.id)
            done = run_trial(blank, built.case, built.control, candidate, built.inputs, self.job.settings)
            healthy = not built.inputs.spoiled
            del built, candidate
        except Failure as failure:
            done, healthy = failure.ending(blank), True
        except KeyboardInterrupt as error:  # Ctrl-C never reaches a worker, so the user's code raised it.
            done, healthy = Failure("error", describe(error), locate(error)).ending(blank), False
        if done.failed:
            # The candidate may have written to arrays that the case's other functions close over.
            self._built = None
        if done.status == "error":
            healthy = healthy and device_works()
        if healthy:
            gc.collect()
            mx.clear_cache()
        return Measured(trial=done, learned=self.learned(), healthy=healthy)

    def input_hash(self, case: int, fresh: bool = False) -> str | None:
        if fresh:
            self._built = None
        try:
            with users_code("set-up", (InputError,)):
                return self.build(case).inputs.hash
        except Failure:
            return None

    def digests(self, names: list[str]) -> dict[str, str | None]:
        return self._sources.of(names)

    def learned(self) -> Learned:
        capture, sources = self._capture, self._sources.current()
        if capture is None:
            return Learned(inputs=schema.Inputs(), activation_ranges={}, sources=sources, warnings=[])
        usage = capture.usage
        return Learned(
            inputs=schema.Inputs(
                origin=capture.recipe.origin,
                capture=public_path(capture.name),
                model=capture.recipe.model,
                sha256=capture.digest() if capture.digest else None,
                notes=[scrub(note) for note in usage.notes],
            ),
            activation_ranges={
                name: schema.ActivationRange(shape=shape, max_abs=peak if peak < float("inf") else None)
                for name, (shape, peak) in usage.ranges.items()
            },
            sources=sources,
            warnings=[Caution(code=code, message=text) for code, text in usage.warnings.items()],
        )

    def _too_many(self) -> InputError:
        return InputError(
            f"{self.job.target} has more than the limit of {schema.MOST_TRIALS:,} trials. Split it."
        )

    def _open_capture(self) -> Capture | None:
        wanted = any("capture" in point.benchmark.arguments for point in self._points)
        if not wanted:
            if self.job.capture not in (None, SAMPLE) or self.job.tensor_names:
                raise InputError(
                    f"{self.job.target} uses no capture. Give its function a `capture` argument."
                )
            return None
        keys = Recipe.model_fields.keys() - self._keys
        self._keys |= keys
        settings = {key: value for key, value in self.job.params.items() if key in keys}
        return load_capture(self.job.capture or SAMPLE, self.job.tensor_names, **settings)

    def build(self, index: int) -> Built:
        if self._built and self._built.index == index:
            return self._built
        self._built = None
        point = self._points[index]
        supplied = {"capture": self._capture, "backend": self._backend}
        arguments = {name: supplied[name] for name in point.benchmark.arguments if name in supplied}
        seed_generators(self.job.settings.seed)
        with users_code("benchmark", (InputError,)):
            case = point.benchmark(**(arguments | point.options | point.params))
            if not isinstance(case, Case):
                raise TypeError(
                    f"{point.benchmark.name} should return a qsabench.Case, not {type(case).__name__}"
                )
            trials = [
                (_blank(point, name, getattr(entry, "params", {})), entry) for name, entry in case.entries()
            ]
        if self.job.tolerance is not None:
            case = replace(case, tolerance=make_tolerance(self.job.tolerance, self.job.target))
        self._built = Built(index, case, trials)
        return self._built

    def set_up(self, case: int, identifier: str) -> tuple[Built, Candidate]:
        """The trial's case, with its inputs and control made, and its candidate."""
        built = self.build(case)
        entry = next((entry for trial, entry in built.trials if trial.id == identifier), None)
        if entry is None:
            raise Failure("error", "The benchmark gave other candidates when it was built again.")
        with users_code("set-up", (InputError,)):
            if self._backend != active_backend():
                raise Skip(f"This machine has no {self._backend} back end.")
            if isinstance(entry, Candidate) and entry.skip:
                raise Skip(entry.skip)
            control = built.control
            return built, control if entry is built.case.control else resolve(entry, built.inputs.values)


def _chosen_backend(wanted: object) -> str:
    """Another back end's trials can be listed anywhere, and the CPU's can be run anywhere."""
    if wanted is None:
        return active_backend()
    if wanted not in schema.BACKENDS:
        raise unknown("backend", str(wanted), schema.BACKENDS)
    if wanted == "cpu":
        mx.set_default_device(mx.Device(mx.cpu))
    return str(wanted)


def _blank(point: Point, variant: str, own: Any) -> Trial:
    group, params = point.benchmark.name, plain(point.params) | plain(own)
    return Trial(
        id=trial_id(group, variant, params),
        group=group,
        variant=variant,
        params=params,
        candidate_params=list(plain(own)),
        status="skipped",
    )


def device_works() -> bool:
    """A CUDA error such as an illegal access sticks to the process, and fails everything after it."""
    try:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return int(mx.arange(16).sum()) == 120
    except Exception:
        return False
