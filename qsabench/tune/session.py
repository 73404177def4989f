"""A worker that tunes. Each config is a request of its own, so that a crash or a hang has an owner."""

import gc
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.case.benchmark import Benchmark
from qsabench.case.case import Candidate, Skip, resolve
from qsabench.case.space import Config
from qsabench.machine.backend import active_backend
from qsabench.result.ids import trial_id
from qsabench.result.trial import Trial
from qsabench.runner.job import Job
from qsabench.runner.messages import Measured
from qsabench.runner.worker.grid import plain
from qsabench.runner.worker.session import Built, Session, device_works
from qsabench.tables.keys import encode_key
from qsabench.timing.arms import Failure, users_code
from qsabench.timing.clocks import WallClock
from qsabench.timing.trial import run_trial
from qsabench.tune.breadcrumb import Breadcrumb
from qsabench.tune.configs import check_wanted, configs_of, entry_for, is_wanted
from qsabench.tune.heat import Heat
from qsabench.tune.messages import Answer, Fault, Offer, Standings

VARIANT = "tuned"


class TuneSession(Session):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._heat: Heat | None = None

    def benchmarks(self) -> list[Benchmark]:
        return [benchmark.for_tuning() for benchmark in super().benchmarks()]

    def expand(self, case: int) -> list[Trial]:
        """One trial for a case, with its `offer`. A case without configs has none."""
        try:
            built = self.build(case)
        except Failure:
            return super().expand(case)
        if not (configs := configs_of(built.case)):
            return []
        first = built.trials[0][0]
        params = plain(self._points[case].params)
        settings = {key: value for key, value in self.job.params.items() if key not in self._keys}
        check_wanted(configs, settings)
        offer = Offer(
            key=encode_key(params if built.case.shape is None else built.case.shape),
            configs=[config for config in configs if is_wanted(config, settings)],
        )
        fields = list({name: None for config in configs for name in config})
        names = {"id": trial_id(first.group, VARIANT, params), "variant": VARIANT, "params": params}
        return [first.model_copy(update=names | {"candidate_params": fields, "offer": offer})]

    def begin(self, case: int, crumb: str) -> Answer:
        def start() -> None:
            self._end_heat()
            built = self._with_control(case)
            settings, breadcrumb = self.job.settings, Breadcrumb(Path(crumb))
            self._heat = Heat(built.case, built.control, built.inputs, settings, breadcrumb, WallClock())

        return self._answer(start)

    def admit(self, case: int, config: Config, number: int | None) -> Answer:
        """Check a config, and with a `number` enter it for the race."""

        def enter() -> None:
            assert self._heat
            if number is None:
                self._heat.check(self._candidate(case, config))
            else:
                self._heat.admit(number, self._candidate(case, config))

        return self._answer(enter)

    def lap(self, identifier: str, seconds: float) -> Answer:
        assert self._heat
        heat, coin = self._heat, random.Random(f"{self.job.settings.seed}/{identifier}/race")
        return self._answer(lambda: heat.lap(seconds, coin))

    def confirm(
        self, case: int, trial: dict[str, Any], config: Config, rival: Config | None, settings: dict[str, Any]
    ) -> Measured:
        """A whole trial of `config` on fresh samples, against the config `rival` or else the control."""
        self._end_heat()
        blank = Trial.model_validate(trial)
        try:
            built = self._with_control(case)
            control = built.control if rival is None else self._candidate(case, rival)
            chosen = self.job.settings.model_copy(update=settings)
            done = run_trial(blank, built.case, control, self._candidate(case, config), built.inputs, chosen)
        except Failure as failure:
            done = failure.ending(blank)
        if healthy := done.status == "ok" or self._is_healthy():
            gc.collect()
            mx.clear_cache()
        return Measured(trial=done, learned=self.learned(), healthy=healthy)

    def _with_control(self, case: int) -> Built:
        built = self.build(case)
        with users_code("set-up", (InputError,)):
            if self._backend != active_backend():
                raise Skip(f"This machine has no {self._backend} back end.")
            assert built.control
        return built

    def _candidate(self, case: int, config: Config) -> Candidate:
        built = self.build(case)
        with users_code("set-up"):
            return resolve(entry_for(built.case, config), built.inputs.values)

    def _answer(self, step: Callable[[], Standings | None]) -> Answer:
        try:
            with users_code("tuning", (InputError,)):
                return Answer(standings=step())
        except Failure as failure:
            healthy = failure.status == "skipped" or self._is_healthy()
            return Answer(
                fault=Fault(
                    status=failure.status, error=failure.message, detail=failure.detail, healthy=healthy
                )
            )

    def _is_healthy(self) -> bool:
        """After a failure, with the inputs put back."""
        inputs = vars(self._built).get("inputs") if self._built else None
        if not device_works():
            return False
        if inputs and inputs.are_changed():
            inputs.restore()
        return not (inputs and inputs.spoiled)

    def _end_heat(self) -> None:
        if self._heat:
            self._heat.close()
        self._heat = None
