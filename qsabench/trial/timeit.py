"""Timing one function alone, from Python."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from qsabench.arrays import generators_kept, library_of
from qsabench.arrays.mlx_kernel_call import refused_kernel_call
from qsabench.arrays.walk import NothingToEvaluate, Role, arrays_in
from qsabench.base.errors import InputError
from qsabench.case.case import Candidate, Case, Entry
from qsabench.checks.failure import Failed
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.side import BoundSide
from qsabench.checks.time_limit import TimedOut, time_limit
from qsabench.machine import conditions
from qsabench.result.alone import SoloTiming
from qsabench.result.warnings import NearEmpty
from qsabench.stats.alone import median_interval
from qsabench.stats.schedule import MOST_BLOCKS, Rounds
from qsabench.stats.verdict import log_threshold
from qsabench.trial.checking import inputs_kept
from qsabench.trial.plan import clocks_for, warmed_timer
from qsabench.trial.sampling import Sampler
from qsabench.trial.settings import check_usable, fitted_settings
from qsabench.trial.setup import Setup
from qsabench.trial.timing import is_near_empty

_SAMPLES_A_BLOCK = 4


def timeit(
    fn: Entry,
    /,
    *inputs: Any,
    flops: float | None = None,
    bytes: float | None = None,
    state: Callable[[], Any] | None = None,
    steps: int = 1,
    **options: Any,
) -> SoloTiming:
    """Time `fn(*inputs)` in this process, warmed up and with its outputs evaluated.

    `options` are those of `measure`. What `fn` raises is raised here.
    """
    settings = fitted_settings(options, "qsabench.timeit")
    check_usable(settings)
    if isinstance(fn, str):
        raise TypeError("qsabench.timeit takes a function and its inputs, not text: timeit(lambda: x @ x).")
    case = Case(control=fn, flops=flops, bytes=bytes, state=state, steps=steps)
    setup = Setup(case, GuardedInputs(inputs), settings)
    name = getattr(getattr(fn, "fn", fn), "__name__", "function")
    limit = time_limit(settings.timeout) if "timeout" in options else nullcontext()
    try:
        with generators_kept(), inputs_kept(setup), limit:
            return _timing(name, _bound(setup, setup.built(fn)), setup)
    except TimedOut:
        raise TimeoutError(f"{name} timed out after {settings.timeout:g} s.") from None
    except Failed as failed:
        error = failed.__cause__ or InputError(str(failed))
    if refusal := refused_kernel_call(error):
        error.add_note(refusal)
    raise error


def _bound(setup: Setup, side: Candidate) -> BoundSide:
    """A function need return no arrays if it can reach none whose work might be left undone."""
    try:
        return setup.bind("function", side)
    except Failed as failed:
        reached = arrays_in((side.fn, setup.inputs.values), Role.HELD)
        is_lazy = any(library_of(array).waiter([array]) for array in reached)
        if is_lazy or not isinstance(failed.__context__, NothingToEvaluate):
            raise
    fn, done = side.fn, np.ones(1)

    def plain(*inputs: Any) -> Any:
        fn(*inputs)
        return done

    return setup.bind("function", replace(side, fn=plain))


def _timing(name: str, side: BoundSide, setup: Setup) -> SoloTiming:
    # The first clock is the one whose time a loop pays.
    settings, clock = setup.settings, clocks_for([side], setup)[0]
    with warmed_timer(clock, [side], setup) as timer:
        if not timer:
            raise InputError(f"{name} does no work on the GPU, so the {clock} clock cannot time it.")

        def is_narrow(samples: Sequence[float]) -> bool:
            median, interval = median_interval(samples)
            return bool(interval and math.log(interval[1] / median) <= log_threshold(settings.threshold))

        most = _SAMPLES_A_BLOCK * (settings.blocks or MOST_BLOCKS)
        sampler = Sampler(
            Rounds(name, most, None if settings.blocks else is_narrow),
            lambda order: timer.sample_each([side.work] * len(order)),
            timer.clock,
            math.inf if settings.blocks else settings.budget,
        )
        sampler.run()
        best_ms = min(reading.wall_ms for reading in sampler.readings[name])
        is_empty = is_near_empty(side, timer, setup.wall, best_ms)
    warnings = conditions.warnings_for(conditions.current_state(), sustained=bool(settings.sustain))
    if is_empty:
        warnings.append(NearEmpty())
    fields: dict[str, Any] = {"clock": clock, "repeats": timer.repeats, "warnings": warnings}
    return SoloTiming.of(name, sampler.ms(name), timer.tick_ms, **setup.case.amounts(name), **fields)
