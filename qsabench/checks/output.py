"""Judging one array of the candidate's against the control's."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qsabench.arrays import Array, is_float
from qsabench.arrays.walk import Leaves, Place
from qsabench.base.units import over_limit
from qsabench.case.tolerance import Tolerance
from qsabench.checks.difference import Difference, count_not_close, difference, extent
from qsabench.checks.local import LocalError, Probes, local_error
from qsabench.checks.logits import Divergence, divergence, may_be_logits
from qsabench.checks.precision import Precision
from qsabench.checks.reference import further_from_truth
from qsabench.checks.variations import Kind
from qsabench.result.trial import Worst

# A `relative_rmse` is outweighed by a few huge values if the rest is off by this many times its limit: beside
# a mask, or else beside outliers and by this share of its own size.
_FAR_OVER, _FAR_OFF = 10, 0.5
# However sensitive the control is, a larger relative error does not pass as rounding on the given input.
_MOST_ROUNDING = 0.1
_FEW = 2**20
_MAY_BE_MEANT = "If the change is meant to lose precision, give it a `tolerance=`."
_MAY_BE_ROUNDING = (
    "If it may be rounding, a `reference=` in a wider dtype shows which side is nearer the truth."
)


class Terms(NamedTuple):
    """What all outputs are judged by. `probe` and `scale` are called only for one that would fail.

    `scale` gives the size of the numbers that the function works with.
    """

    tolerance: Tolerance
    kind: Kind
    has_floats: bool
    probe: Callable[[], Probes]
    scale: Callable[[], float]


class Output:
    """The array at `place` on each side. They are fetched for each use, since they may be in a file."""

    def __init__(self, place: Place, control: Leaves, candidate: Leaves, precision: Precision) -> None:
        self.place, self._sides, self._precision = place, (control, candidate), precision
        count = math.prod((expected := control[place]).shape)
        # One set of leaves stands for both sides where their bits are known to be equal.
        is_same = control is candidate
        self.found = Difference(count, count, count) if is_same else difference(expected, candidate[place])
        self.is_float, self._shape = is_float(expected), tuple(expected.shape)
        self.problem: str | None = None
        self.advice: str | None = None
        self.logits: Divergence | None = None
        self.pooled = ""
        self._pointer: Difference | LocalError = self.found

    def judged(self, terms: Terms) -> str | None:
        """What is wrong with this output, if anything."""
        found, tolerance, of_all = self.found, terms.tolerance, f"of {self.found.count:,} elements"
        if found.stray_non_finite:
            return f"is NaN or infinite on one side alone in {found.stray_non_finite:,} {of_all}"
        if tolerance.bits and found.equal_bits < found.count:
            return f"has other bits in {found.count - found.equal_bits:,} {of_all}"
        if problem := self._as_logits(tolerance):
            return problem
        if found.equal == found.count:
            return None
        if tolerance.judges_elements and (far := count_not_close(*self._arrays(), tolerance)):
            return f"is beyond atol and rtol in {far:,} {of_all}"

        # Beside floats, a relative limit is meant for those, and integers are likely to be ids.
        relative = tolerance.relative_rmse if self.is_float or not terms.has_floats else None
        is_named = {tolerance.max_abs, tolerance.equal_fraction, relative} != {None}
        if self.logits or is_named or tolerance.judges_elements:
            return self._over(tolerance.relative_rmse, tolerance.max_abs) or self._outweighed(terms)
        if self.is_float:
            return self._beyond_rounding(terms)
        # On another input, as many choices may tip as rounding tips in the control.
        tipped = 0 if terms.kind is Kind.GIVEN else sum(n.count - n.equal for n in self._noise(terms.probe()))
        return (
            f"differs in {found.count - found.equal:,} {of_all}"
            if found.count - found.equal > tipped
            else None
        )

    def own_divergence(self) -> Divergence | None:
        control, candidate = self._arrays()
        is_judged = may_be_logits(control) and not self.found.stray_non_finite
        return divergence(control, candidate, self._precision.rms) if is_judged else None

    def appeal_to(self, truth: Array) -> None:
        further = further_from_truth(truth, *self._arrays(), self._precision)
        lead = f"{self.problem}, and " if self.problem else ""
        self.problem = further and f"{lead}is further from the reference than the control is: {further}"
        self.advice = None

    def worst(self) -> Worst | None:
        if self._pointer.worst_at is None:
            return None
        control, candidate = (
            str(value) if isinstance(value, complex) or not math.isfinite(value) else value
            for value in self._pointer.worst_values
        )
        index = [int(i) for i in np.unravel_index(self._pointer.worst_at, self._shape)]
        return Worst(output=str(self.place), index=index, control=control, candidate=candidate)

    def _arrays(self) -> tuple[Array, Array]:
        return self._sides[0][self.place], self._sides[1][self.place]

    def _near(self, kind: Kind) -> tuple[int, ...] | None:
        """On other inputs, a large output is looked at closely only at its ends and where it is worst."""
        found = self.found
        return (
            None if kind is Kind.GIVEN or found.count <= _FEW else (0, found.worst_at or 0, found.count - 1)
        )

    def _noise(self, probes: Probes) -> list[Difference]:
        return [difference(self._sides[0][self.place], each[self.place]) for each in probes.outputs]

    def _as_logits(self, tolerance: Tolerance) -> str | None:
        if not self.logits:
            return None
        if tolerance.kl is not None and self.logits.kl > tolerance.kl:
            return f"has a kl of {over_limit(self.logits.kl, tolerance.kl, self.pooled)}"
        if tolerance.worst_kl is not None and self.logits.worst_kl > (limit := tolerance.worst_kl):
            return f"has a kl of {over_limit(self.logits.worst_kl, limit, ' in one row')}"
        if self.logits.top1 < (tolerance.top1 or 0):
            top1 = f"{self.logits.top1:.6g}{self.pooled}"
            return f"has a top1 of {top1}, under the limit of {tolerance.top1:.6g}"
        return None

    def _over(self, relative_rmse: float | None, max_abs: float | None) -> str | None:
        found = self.found
        if relative_rmse is not None and found.relative_rmse > relative_rmse:
            return f"has a relative_rmse of {over_limit(found.relative_rmse, relative_rmse)}"
        if max_abs is not None and found.max_abs > max_abs:
            return f"has a max_abs error of {over_limit(found.max_abs, max_abs)}"
        return None

    def _outweighed(self, terms: Terms) -> str | None:
        """A `relative_rmse` is of the whole output, so by itself it would let a mask hide any error."""
        limits = terms.tolerance.limits()
        if terms.kind is Kind.EDGE or not self.is_float or limits.keys() - {"scale"} != {"relative_rmse"}:
            return None
        error = local_error(*self._arrays(), self._precision, near=self._near(terms.kind))
        far = _FAR_OVER * limits["relative_rmse"]
        if error.unmasked_rmse <= far and error.rms <= max(_FAR_OFF, far):
            return None
        self._pointer = error
        return (
            "is within its relative_rmse only because of a few huge values, such as a mask: the rest is off "
            f"by {max(error.unmasked_rmse, error.rms):.3g} times its size"
        )

    def _beyond_rounding(self, terms: Terms) -> str | None:
        """By the dtype's limits, or by more where the control itself is that sensitive to rounding."""
        usual, scale = self._precision, 1 if terms.tolerance.scale is None else terms.tolerance.scale
        if terms.kind is Kind.EDGE:
            # Honest formulas lose digits at an edge, and most of all in the smallest elements.
            scale *= usual.slack
            usual = usual._replace(least=max(usual.least, extent(self._arrays()[0]).mean))
        limits = usual._replace(rms=scale * usual.rms, worst=scale * usual.worst)
        if not (problem := self._beyond(limits, terms.kind, Probes(), [])):
            return None
        found, noise = self.found, self._noise(probes := terms.probe())
        remaining = self._beyond(limits, terms.kind, probes, noise) if noise else problem
        moved, rounding = max((x.relative_rmse for x in noise), default=None), usual.worst * terms.scale()
        is_all_rounding = moved is not None and moved >= _MOST_ROUNDING
        if terms.kind is not Kind.GIVEN:
            # Where an output has cancelled, a step moves either all of it or none.
            has_cancelled = (is_all_rounding or moved == 0) and found.max_abs <= rounding
            return None if has_cancelled else remaining
        has_cancelled = is_all_rounding and found.largest + found.max_abs <= usual.slack * rounding
        if not remaining and (has_cancelled or found.relative_rmse <= max(_MOST_ROUNDING, limits.rms)):
            return None
        if not remaining or found.relative_rmse <= usual.slack * limits.rms:
            self.advice = f"{_MAY_BE_ROUNDING} {_MAY_BE_MEANT}"
        elif found.relative_rmse <= _MOST_ROUNDING:
            self.advice = _MAY_BE_MEANT
        return remaining or problem

    def _moves_everywhere(self, moved: list[Array], limits: Precision) -> bool:
        """One huge element that cancels can make up all of a relative RMSE, but not of the local one."""
        control = self._arrays()[0]
        return any(local_error(control, each, limits).rms >= _MOST_ROUNDING / 2 for each in moved)

    def _beyond(self, limits: Precision, kind: Kind, probes: Probes, noise: list[Difference]) -> str | None:
        # The largest of a few moves is about twice the usual one.
        found, moves = self.found, 2 * probes.step
        gain = max([1, *(each.relative_rmse / moves for each in noise)])
        largest = max([found.largest, *(each.max_abs / moves for each in noise)])
        self._pointer = found
        if problem := self._over(limits.rms * gain, limits.worst * largest):
            return problem
        moved = [each[self.place] for each in probes.outputs]
        # Where rounding moves the whole output, an element's neighbours say nothing of its size.
        if gain > 2 and gain * moves >= _MOST_ROUNDING and self._moves_everywhere(moved, limits):
            return None
        error = local_error(*self._arrays(), limits, probes=moved, step=probes.step, near=self._near(kind))
        for name, value, limit in (("an", error.worst, limits.worst), ("an rms", error.rms, limits.rms)):
            if value > limit:
                self._pointer = error
                return f"has {name} error of {over_limit(value, limit, ' times the local size')}"
        return None
