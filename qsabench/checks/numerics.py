"""Judging a candidate's outputs against the control's."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from qsabench.arrays import Array, dtype_name, is_array, is_float
from qsabench.arrays.tree import Leaves
from qsabench.case.tolerance import Tolerance
from qsabench.checks.difference import Difference, difference
from qsabench.checks.local import LocalError, local_error
from qsabench.checks.logits import Divergence, divergence, may_be_logits
from qsabench.checks.numbers import IntegersApart, own_precision
from qsabench.checks.precision import FLOAT64, Precision
from qsabench.checks.reference import further_from_truth
from qsabench.result.trial import SIDES, Arm, Side, Trial, Worst
from qsabench.result.warnings import listed

# A `relative_rmse` hides errors when they are this share of their local size, and so many times its limit.
_FAR_OFF, _FAR_OVER = 0.5, 10


class Probes(NamedTuple):
    """The control's outputs on inputs that were moved by the share `step`."""

    outputs: Sequence[Leaves] = ()
    step: float = 1.0

    def through(self, change: Callable[[Leaves], Leaves]) -> "Probes":
        return Probes(list(map(change, self.outputs)), self.step)


@dataclass(frozen=True)
class Numerics:
    """The errors of the worst output. `problem` says why they do not pass, if they do not.

    `blank` has the outputs whose agreement shows nothing, each with its warning's code.
    """

    problem: str | None
    max_abs: float | None = None
    relative_rmse: float | None = None
    equal_fraction: float | None = None
    worst: Worst | None = None
    kl: float | None = None
    top1: float | None = None
    worst_kl: float | None = None
    reference_errors: dict[Side, float | None] = field(default_factory=dict)
    blank: dict[str, str] = field(default_factory=dict)

    def added_to(self, trial: Trial) -> Trial:
        names = ("max_abs", "relative_rmse", "equal_fraction", "worst", "kl", "top1", "worst_kl")
        arms: dict[str, Arm] = {
            side: (getattr(trial, side) or Arm()).model_copy(update={"reference_error": error})
            for side, error in self.reference_errors.items()
        }
        return trial.model_copy(update={**{name: getattr(self, name) for name in names}, **arms})


def compare(
    control: Mapping[str, Any],
    candidate: Mapping[str, Any],
    tolerance: Tolerance | None,
    truth: Mapping[str, Any] | None = None,
    inputs: Sequence[Array] = (),
    probe: Callable[[], Probes] = Probes,
) -> Numerics:
    """Compare two functions' outputs, as `output_leaves` gives them. `truth` is the reference's.

    `inputs` give Python floats their precision. `probe` is called only if an output would fail without it.
    """
    if problem := other_structure(control, candidate):
        return Numerics(problem)
    tolerance = tolerance or Tolerance()
    precisions = {path: own_precision(leaf, inputs) for path, leaf in control.items() if is_array(leaf)}
    apart = IntegersApart(control, candidate)
    control, candidate, truth = apart(control), apart(candidate), truth and apart(truth)
    arrays = {path: leaf for path, leaf in control.items() if is_array(leaf)}
    has_floats = any(map(is_float, arrays.values()))
    outputs = [
        _Output(path, leaf, candidate[path], precisions.get(path, FLOAT64)) for path, leaf in arrays.items()
    ]
    count = sum(each.found.count for each in outputs)
    equal_fraction = sum(each.found.equal for each in outputs) / count if count else 1.0
    if tolerance.judges_logits:
        _add_logits(outputs)
    probe_apart = cache(lambda: probe().through(apart))
    for output in outputs:
        output.problem = output.judged(tolerance, has_floats, probe_apart)
    if equal_fraction < (least := tolerance.equal_fraction or 0):
        problem = f"equal_fraction is {equal_fraction:.9g}, under the limit of {least:.9g}"
    # Whoever asks for equal bits is not content with a better answer.
    if truth and not tolerance.bits:
        for output in [each for each in outputs if problem or each.problem]:
            output.appeal_to(truth[output.path])
        problem = problem if any(each.problem for each in outputs) else None

    shown = max(
        outputs, key=lambda each: (bool(each.problem), each.found.stray_non_finite, each.found.max_abs)
    )
    problem, worst = f"{shown.path} {shown.problem}" if shown.problem else problem, shown.worst()
    if problem and worst:
        place = f". Worst at {worst.index}" if worst.index else ""
        problem += f"{place}: {_short(worst.candidate)} in place of {_short(worst.control)}"
    strays = any(each.found.stray_non_finite for each in outputs)
    logits = [each.logits for each in outputs if each.logits]
    numerics = Numerics(
        problem and f"{problem}.",
        max_abs=None if strays else _largest(each.found.max_abs for each in outputs),
        relative_rmse=None if strays else _largest(each.found.relative_rmse for each in outputs),
        equal_fraction=equal_fraction,
        worst=worst,
        kl=_largest(each.kl for each in logits),
        top1=min((each.top1 for each in logits), default=None),
        worst_kl=_largest(each.worst_kl for each in logits),
        blank={each.path: code for each in outputs if (code := each.blankness())},
    )
    if not truth:
        return numerics
    errors = {
        side: _reference_error(truth, leaves)
        for side, leaves in zip(SIDES, (control, candidate), strict=True)
    }
    return replace(numerics, reference_errors=errors)


def other_structure(
    control: Mapping[str, Any], candidate: Mapping[str, Any], any_precision: bool = False
) -> str | None:
    if control.keys() != candidate.keys():
        return f"The outputs are {listed(candidate)} in place of {listed(control)}."
    for path, expected in control.items():
        if _kind(candidate[path], any_precision) != _kind(expected, any_precision):
            return f"{path} is {_kind(candidate[path]):.200} in place of {_kind(expected):.200}."
    return None


def alike(control: Mapping[str, Any], candidate: Mapping[str, Any]) -> list[str]:
    """The paths that have one dtype and shape on both sides."""
    return [path for path in control if path in candidate and _kind(control[path]) == _kind(candidate[path])]


class _Output:
    """One array of each side."""

    def __init__(self, path: str, control: Array, candidate: Array, precision: Precision) -> None:
        self.path, self._control, self._candidate, self._precision = path, control, candidate, precision
        self.found = difference(control, candidate)
        self.problem: str | None = None
        self.logits: Divergence | None = None
        self.pooled, self._is_outweighed = "", False
        self._pointer: Difference | LocalError = self.found

    def judged(self, tolerance: Tolerance, has_floats: bool, probe: Callable[[], Probes]) -> str | None:
        """What is wrong with this output, if anything."""
        found, of_all = self.found, f"of {self.found.count:,} elements"
        if found.stray_non_finite:
            return f"is NaN or infinite on one side alone in {found.stray_non_finite:,} {of_all}"
        if tolerance.bits and found.equal_bits < found.count:
            return f"has other bits in {found.count - found.equal_bits:,} {of_all}"
        if self.logits:
            if tolerance.kl is not None and self.logits.kl > tolerance.kl:
                return f"has a kl of {self.logits.kl:.3g}{self.pooled}, over the limit of {tolerance.kl:.3g}"
            if tolerance.worst_kl is not None and self.logits.worst_kl > (limit := tolerance.worst_kl):
                return f"has a kl of {self.logits.worst_kl:.3g} in one row, over the limit of {limit:.3g}"
            if self.logits.top1 < (tolerance.top1 or 0):
                top1 = f"{self.logits.top1:.6g}{self.pooled}"
                return f"has a top1 of {top1}, under the limit of {tolerance.top1:.6g}"
        if found.equal == found.count:
            return None

        # Beside floats, a relative limit is meant for those, and integers are likely to be ids.
        relative = tolerance.relative_rmse if is_float(self._control) or not has_floats else None
        if self.logits or {tolerance.max_abs, tolerance.equal_fraction, relative} != {None}:
            problem = self._over(tolerance.relative_rmse, tolerance.max_abs)
            if not problem and is_float(self._control) and tolerance.limits().keys() == {"relative_rmse"}:
                error = local_error(self._control, self._candidate, self._precision)
                self._is_outweighed = error.rms > max(_FAR_OFF, _FAR_OVER * (relative or 0))
            return problem
        if not is_float(self._control):
            return f"differs in {found.count - found.equal:,} {of_all}"
        usual, scale = self._precision, 1 if tolerance.scale is None else tolerance.scale
        limits = usual._replace(rms=scale * usual.rms, worst=scale * usual.worst)
        return self._over(limits.rms, limits.worst * found.largest) or self._locally(limits, probe)

    def own_divergence(self) -> Divergence | None:
        is_judged = may_be_logits(self._control) and not self.found.stray_non_finite
        return divergence(self._control, self._candidate, self._precision.rms) if is_judged else None

    def appeal_to(self, truth: Array) -> None:
        further = further_from_truth(truth, self._control, self._candidate, self._precision)
        lead = f"{self.problem}, and " if self.problem else ""
        self.problem = further and f"{lead}is further from the reference than the control is: {further}"

    def worst(self) -> Worst | None:
        if self._pointer.worst_at is None:
            return None
        control, candidate = (
            str(value) if isinstance(value, complex) or not math.isfinite(value) else value
            for value in self._pointer.worst_values
        )
        index = [int(i) for i in np.unravel_index(self._pointer.worst_at, tuple(self._control.shape))]
        return Worst(output=self.path, index=index, control=control, candidate=candidate)

    def blankness(self) -> str | None:
        if self._is_outweighed:
            return "loose_tolerance"
        if not self.found.finite:
            return "no_finite_output" if self.found.count else "empty_output"
        # One zero, or integers that are all zero, is often the answer: a difference, a count, a flag.
        is_zero = is_float(self._control) and self.found.count > 1 and not self.found.largest
        return "zero_output" if is_zero and self.found.finite == self.found.count else None

    def _over(self, relative_rmse: float | None, max_abs: float | None) -> str | None:
        found = self.found
        if relative_rmse is not None and found.relative_rmse > relative_rmse:
            return f"has a relative_rmse of {found.relative_rmse:.3g}, over the limit of {relative_rmse:.3g}"
        if max_abs is not None and found.max_abs > max_abs:
            return f"has a max_abs error of {found.max_abs:.3g}, over the limit of {max_abs:.3g}"
        return None

    def _locally(self, limits: Precision, probe: Callable[[], Probes]) -> str | None:
        sides = self._control, self._candidate
        error = local_error(*sides, limits)
        if (error.worst > limits.worst or error.rms > limits.rms) and (probes := probe()).outputs:
            moved = [outputs[self.path] for outputs in probes.outputs]
            error = local_error(*sides, limits, probes=moved, step=probes.step)
        for name, value, limit in (("an", error.worst, limits.worst), ("an rms", error.rms, limits.rms)):
            if value > limit:
                self._pointer = error
                return f"has {name} error of {value:.3g} times the local size, over the limit of {limit:.3g}"
        return None


def _add_logits(outputs: Sequence[_Output]) -> None:
    """The steps of a run count as rows of one output, since a decode step has only one."""
    runs = defaultdict(list)
    for output in outputs:
        if found := output.own_divergence():
            runs[re.sub(r"^step \d+ ", "", output.path)].append((output, found))
    for steps in runs.values():
        kl, top1, _ = map(statistics.fmean, zip(*(found for _, found in steps), strict=True))
        for output, found in steps:
            output.logits = Divergence(kl, top1, found.worst_kl)
            output.pooled = f" over all {len(steps):,} steps" * (len(steps) > 1)


def _reference_error(truth: Mapping[str, Any], outputs: Mapping[str, Any]) -> float | None:
    """The largest relative RMSE of the float outputs, or of the others if there are none."""
    paths = [path for path, leaf in outputs.items() if is_array(leaf)]
    floats = [path for path in paths if is_float(outputs[path])]
    found = [difference(truth[path], outputs[path]) for path in floats or paths]
    return _largest(math.inf if each.stray_non_finite else each.relative_rmse for each in found)


def _kind(leaf: Any, any_precision: bool = False) -> str:
    if not is_array(leaf):
        return repr(leaf)
    return f"{'complex' in dtype_name(leaf) if any_precision else dtype_name(leaf)} {list(leaf.shape)}"


def _short(value: float | str) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _largest(values: Iterable[float]) -> float | None:
    """None in place of infinity, which JSON cannot hold."""
    largest = max(values, default=math.inf)
    return largest if math.isfinite(largest) else None
