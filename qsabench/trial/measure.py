"""One trial from Python."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from qsabench.arrays import generators_kept, is_array
from qsabench.arrays import settings as process_settings
from qsabench.case.case import Case, Entry, Fastest, resolve
from qsabench.case.tolerance import Tolerance
from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.time_limit import TimedOut, time_limit
from qsabench.result.ids import trial_id
from qsabench.result.trial import Trial
from qsabench.trial.checking import inputs_kept
from qsabench.trial.pipeline import run_trial
from qsabench.trial.race import rank_options
from qsabench.trial.settings import check_usable, fitted_settings
from qsabench.trial.setup import Setup


def measure(
    control: Entry | Fastest,
    candidate: Entry,
    /,
    *inputs: Any,
    tolerance: Tolerance | None = None,
    reference: Callable[..., Any] | None = None,
    domain: Callable[..., object] | None = None,
    view: Callable[[Any], Any] | None = None,
    flops: float | None = None,
    bytes: float | None = None,
    state: Callable[[], Any] | None = None,
    steps: int = 1,
    items: tuple[float, str] | None = None,
    **options: Any,
) -> Trial:
    """Check and time `candidate(*inputs)` against `control(*inputs)` in this process.

    `options` are the measuring flags: blocks, order, warmup, budget, threshold, clock, seed, repeats,
    cache, one_core, sustain, kernels and timeout. A side that raises or gives other outputs shows in
    the trial's `status`.
    """
    settings = fitted_settings(options, "qsabench.measure")
    check_usable(settings)
    if is_array(candidate):
        raise TypeError(
            "The second argument is an array, but should be the candidate. Pass the function, not what it "
            "returns. To time one function alone, use qsabench.timeit."
        )
    name = getattr(getattr(candidate, "fn", candidate), "__name__", "candidate")
    case = Case(
        control=control,
        candidates={name: candidate},
        tolerance=tolerance,
        reference=reference,
        domain=domain,
        view=view,
        flops=flops,
        bytes=bytes,
        state=state,
        steps=steps,
        items=items,
    )
    blank = Trial(id=trial_id("measure", name, {}), group="measure", variant=name, status="skipped")
    setup = Setup(case, GuardedInputs(inputs), settings)
    limit = time_limit(settings.timeout) if "timeout" in options else nullcontext()
    try:
        with generators_kept(), process_settings.kept(), inputs_kept(setup, control), limit:
            if isinstance(control, Fastest):
                control.ranking = rank_options(setup, control)
            with users_code("set-up"):
                sides = resolve(control, inputs), setup.built(candidate)
            return run_trial(blank, setup, *sides)
    except TimedOut:
        message = f"The trial timed out after {settings.timeout:g} s. If it is only slow, raise timeout."
        return fail("error", message).failure.ending(blank)
    except Failed as failed:
        return failed.failure.ending(blank)
