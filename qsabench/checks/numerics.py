"""Judging a candidate's outputs against the control's."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from qsabench.arrays import Array, is_array, is_float
from qsabench.arrays.walk import Leaves, Role
from qsabench.case.tolerance import Tolerance
from qsabench.checks.difference import difference, extent
from qsabench.checks.local import Probes
from qsabench.checks.logits import Divergence
from qsabench.checks.numbers import IntegersApart, own_precision
from qsabench.checks.output import Output, Terms
from qsabench.checks.structure import other_structure
from qsabench.checks.variations import Kind
from qsabench.result.trial import SIDES, Side, Worst


@dataclass(frozen=True)
class Numerics:
    """The errors of the worst output. `problem` says why they do not pass, and ends with any `advice`."""

    problem: str | None
    max_abs: float | None = None
    relative_rmse: float | None = None
    equal_fraction: float | None = None
    worst: Worst | None = None
    kl: float | None = None
    top1: float | None = None
    worst_kl: float | None = None
    reference_errors: dict[Side, float | None] = field(default_factory=dict)
    is_in_state: bool = False
    advice: str | None = None

    def stored(self) -> dict[str, Any]:
        """The figures that a trial holds under the same names."""
        names = ("max_abs", "relative_rmse", "equal_fraction", "worst", "kl", "top1", "worst_kl")
        return {name: getattr(self, name) for name in names}


def compare(
    control: Leaves,
    candidate: Leaves,
    tolerance: Tolerance | None,
    truth: Leaves | None = None,
    inputs: Sequence[Array] = (),
    probe: Callable[[], Probes] = Probes,
    kind: Kind = Kind.GIVEN,
    given_size: float = 0.0,
) -> Numerics:
    """Compare two functions' outputs on one `kind` of input. `truth` is the reference's.

    `inputs` give Python floats their precision. `probe` is called only if an output would fail without it.
    `given_size` is the largest output on the given input.
    """
    if problem := other_structure(control, candidate):
        return Numerics(problem)
    tolerance, apart = tolerance or Tolerance(), IntegersApart(control, candidate)
    control, candidate, truth = apart(control), apart(candidate), truth and apart(truth)
    outputs = [
        Output(place, control, candidate, own_precision(place, leaf, inputs))
        for place, leaf in control.items()
        if is_array(leaf)
    ]

    @cache
    def probe_apart() -> Probes:
        probes = probe()
        return Probes(list(map(apart, probes.outputs)), probes.step)

    @cache
    def scale() -> float:
        sizes = [given_size, *(extent(array).largest for array in inputs if is_float(array))]
        return max(sizes + [each.found.largest for each in outputs if each.is_float])

    terms = Terms(tolerance, kind, any(each.is_float for each in outputs), probe_apart, scale)
    if tolerance.judges_logits:
        _add_logits(outputs)
    for output in outputs:
        output.problem = output.judged(terms)
    count = sum(each.found.count for each in outputs)
    equal_fraction = sum(each.found.equal for each in outputs) / count if count else 1.0
    if equal_fraction < (least := tolerance.equal_fraction or 0):
        problem = f"equal_fraction is {equal_fraction:.9g}, under the limit of {least:.9g}"
    # Whoever asks for equal bits is not content with a better answer.
    if truth and not tolerance.bits:
        for output in [each for each in outputs if problem or each.problem]:
            output.appeal_to(truth[output.place])
        problem = problem if any(each.problem for each in outputs) else None
    numerics = _summed_up(outputs, problem, equal_fraction)
    if not truth:
        return numerics
    errors = {
        side: _reference_error(truth, each) for side, each in zip(SIDES, (control, candidate), strict=True)
    }
    return replace(numerics, reference_errors=errors)


def _summed_up(outputs: Sequence[Output], problem: str | None, equal_fraction: float) -> Numerics:
    shown = max(
        outputs, key=lambda each: (bool(each.problem), each.found.stray_non_finite, each.found.max_abs)
    )
    problem, worst = f"{shown.place} {shown.problem}" if shown.problem else problem, shown.worst()
    if problem and worst:
        place = f". Worst at {worst.index}" if worst.index else ""
        problem += f"{place}: {_short(worst.candidate)} in place of {_short(worst.control)}"
    strays = any(each.found.stray_non_finite for each in outputs)
    logits = [each.logits for each in outputs if each.logits]
    return Numerics(
        problem and " ".join(filter(None, [f"{problem}.", shown.advice])),
        max_abs=None if strays else _largest(each.found.max_abs for each in outputs),
        relative_rmse=None if strays else _largest(each.found.relative_rmse for each in outputs),
        equal_fraction=equal_fraction,
        worst=worst,
        kl=_largest(each.kl for each in logits),
        top1=min((each.top1 for each in logits), default=None),
        worst_kl=_largest(each.worst_kl for each in logits),
        is_in_state=shown.place.role is Role.STATE,
        advice=shown.advice,
    )


def _add_logits(outputs: Sequence[Output]) -> None:
    """The steps of a run count as rows of one output, since a decode step has only one."""
    runs = defaultdict(list)
    for output in outputs:
        if found := output.own_divergence():
            runs[replace(output.place, step=1)].append((output, found))
    for steps in runs.values():
        kl, top1, _ = map(statistics.fmean, zip(*(found for _, found in steps), strict=True))
        for output, found in steps:
            output.logits = Divergence(kl, top1, found.worst_kl)
            output.pooled = f" over all {len(steps):,} steps" if len(steps) > 1 else ""


def _reference_error(truth: Leaves, outputs: Leaves) -> float | None:
    """The largest relative RMSE of the float outputs, or of the others if there are none."""
    places = [place for place, leaf in outputs.items() if is_array(leaf)]
    floats = [place for place in places if is_float(outputs[place])]
    found = [difference(truth[place], outputs[place]) for place in floats or places]
    return _largest(math.inf if each.stray_non_finite else each.relative_rmse for each in found)


def _short(value: float | str) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _largest(values: Iterable[float]) -> float | None:
    """None in place of infinity, which JSON cannot hold."""
    largest = max(values, default=math.inf)
    return largest if math.isfinite(largest) else None
