"""What each patched module costs and saves alone, from a few single calls in place of a loop for each."""

import copy
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays import finish, seed_generators
from qsabench.arrays.mlx_compile import uncompiled
from qsabench.checks.failure import users_code
from qsabench.lossy.distance import HUGE_ERROR, judged_result
from qsabench.lossy.records import SearchStep
from qsabench.lossy.setting import Setting
from qsabench.lossy.sparing import ModuleState, StockModules
from qsabench.lossy.trajectory import Trajectory, run_once
from qsabench.lossy.work import Work
from qsabench.models.calls import ROOT, ModuleCall, arrays_in, has_values
from qsabench.models.rounding import unlimited
from qsabench.models.variant import Variant
from qsabench.result.quality import ModuleEffect

# A module that keeps its last output errs only from its second call on. A long loop can afford a third.
_FEWEST_CALLS, _MOST_CALLS, _STEPS_FOR_A_CALL = 2, 3, 8
_TIMED_CALLS = 4


@dataclass(frozen=True)
class Excerpt(Work):
    """A few of the calls that a loop made of the control."""

    calls: list[ModuleCall]

    def start(self, variant: Variant, seed: int) -> Iterator[Any]:
        seed_generators(seed)
        arguments = [copy.deepcopy((call.args, call.kwargs)) for call in self.calls]
        return (variant(*args, **kwargs) for args, kwargs in arguments)


@dataclass(frozen=True)
class Opening(Work):
    """The first steps of a loop that reaches the model through its methods or its parts."""

    loop: Work

    def start(self, variant: Variant, seed: int) -> Iterator[Any]:
        return (step for step in islice(self.loop.start(variant, seed), _FEWEST_CALLS))


def effects_by_module(setting: Setting, seed: int) -> Generator[SearchStep, None, list[ModuleEffect]]:
    """Worst first. The patch is applied once, and its modules then take turns in the stock model."""
    yield SearchStep("finding the patched modules", 0, 1)
    probe, counts = _probe(setting, seed)
    before: list[StockModules] = []

    def remembering(model: Any) -> Any:
        before.append(StockModules(model))
        return setting.patch(model)

    patched = setting.candidate(remembering)
    (stock,), effects = before, []
    with patched.edits:
        changed = stock.changed(patched.model)
        states = {path: _states_of(module, stock.under(path)) for path, module in changed.items()}
        for state in stock.states.values():
            state.restore()
    host, limits = Variant(stock.model, patched.edits), unlimited(setting.has_logits)
    reference = _run_plainly(probe, host, seed, "control")
    for done, (path, module) in enumerate(changed.items()):
        yield SearchStep(path, done, len(changed))
        own, seen = stock.states[path].module, list[ModuleCall]()
        with host.edits:
            stock.put(path, module, states[path])
        watched = replace(host, around=_keeping_calls(path, seen))
        numerics = judged_result(reference, _run_plainly(probe, watched, seed, "patched model"), limits)
        with host.edits, users_code("patched model"):
            patched_ms = _milliseconds(module, seen)
            stock.put_back(path)
            saved = (_milliseconds(own, seen) - patched_ms) * counts.get(path, 0)
        error = numerics.kl if setting.has_logits else numerics.relative_rmse
        error = HUGE_ERROR if error is None or numerics.problem else error
        effects.append(ModuleEffect(path=path, error=error, saved_ms=None if math.isnan(saved) else saved))
    return sorted(effects, key=lambda each: -each.error)


def _run_plainly(work: Work, variant: Variant, seed: int, who: str) -> Trajectory:
    """A compiled function would hide its modules' calls, and go on using a module that was swapped out."""
    with uncompiled():
        return run_once(work, variant, seed, who)


def _probe(setting: Setting, seed: int) -> tuple[Work, dict[str, float]]:
    """The work to try each module on, and how often a loop, or else a call of the model, calls each."""
    work, calls, counts = setting.work, list[ModuleCall](), Counter[str]()

    def noting(call: ModuleCall) -> Any:
        counts[call.path] += 1
        if work.is_loop and call.path == ROOT and has_values(arrays_in([call.args, call.kwargs])):
            calls.append(call.with_arguments(*copy.deepcopy((call.args, call.kwargs))))
        return call.proceed()

    _run_plainly(work, setting.control().watched(noting), seed, "control")
    if not work.is_loop:
        return work, {path: count / counts[ROOT] for path, count in counts.items()}
    if not calls:
        return Opening(work), dict(counts)
    wanted = min(len(calls), max(_FEWEST_CALLS, min(_MOST_CALLS, len(calls) // _STEPS_FOR_A_CALL)))
    middles = (np.arange(wanted) + 0.5) * len(calls) / wanted
    return Excerpt([calls[int(at)] for at in middles]), dict(counts)


def _states_of(module: Any, stock: list[ModuleState]) -> list[ModuleState]:
    """Of a patched module's parts, and of the stock ones, which it may have changed and now wrap."""
    parts = [*(module.modules() if hasattr(module, "modules") else ()), *(state.module for state in stock)]
    return list(map(ModuleState.of, parts))


def _keeping_calls(path: str, seen: list[ModuleCall]) -> Callable[[ModuleCall], Any]:
    def around(call: ModuleCall) -> Any:
        if call.path == path and len(seen) < _TIMED_CALLS and has_values(arrays_in([call.args, call.kwargs])):
            seen.append(call.with_arguments(*copy.deepcopy((call.args, call.kwargs))))
        return call.proceed()

    return around


def _milliseconds(module: Any, calls: list[ModuleCall]) -> float:
    """The mean over `calls` of the module's median time. NaN if it was not called."""
    medians = []
    for call in calls:
        times = []
        for _ in range(_TIMED_CALLS):
            args, kwargs = copy.deepcopy((call.args, call.kwargs))
            mx.synchronize()
            start = time.perf_counter()
            finish(arrays_in(module(*args, **kwargs)))
            times.append(1e3 * (time.perf_counter() - start))
        medians.append(statistics.median(times))
    return statistics.fmean(medians) if medians else math.nan
