"""One trial from Python."""

from collections.abc import Callable
from typing import Any

from qsabench.case.case import Case, Entry, resolve
from qsabench.case.tolerance import Tolerance
from qsabench.result.ids import trial_id
from qsabench.result.settings import Settings
from qsabench.result.trial import Trial
from qsabench.timing.arms import Failure, users_code
from qsabench.timing.inputs import Inputs
from qsabench.timing.plan import check_settings
from qsabench.timing.trial import run_trial


def measure(
    control: Entry,
    candidate: Entry,
    /,
    *inputs: Any,
    tolerance: Tolerance | None = None,
    view: Callable[[Any], Any] | None = None,
    flops: float | None = None,
    bytes: float | None = None,
    **options: Any,
) -> Trial:
    """Check and time `candidate(*inputs)` against `control(*inputs)` in this process.

    `options` are the measuring flags: blocks, order, warmup, budget, threshold, clock, seed, repeats,
    cache, one_core and sustain. A side that raises or gives other outputs shows in the trial's `status`.
    """
    settings = Settings.checked(options, "qsabench.measure")
    check_settings(settings)
    name = getattr(getattr(candidate, "fn", candidate), "__name__", "candidate")
    case = Case(
        control=control,
        candidates={name: candidate},
        tolerance=tolerance,
        view=view,
        flops=flops,
        bytes=bytes,
    )
    blank = Trial(id=trial_id("measure", name, {}), group="measure", variant=name, status="skipped")
    given = Inputs(inputs)
    try:
        with users_code("set-up"):
            sides = resolve(control, inputs), resolve(candidate, inputs)
    except Failure as failure:
        return failure.ending(blank)
    return run_trial(blank, case, *sides, given, settings)
