"""All that a case's candidates are held to: the control's outputs, the tolerance and the reference."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from qsabench.arrays import Array, converted, is_array, is_float, library_of
from qsabench.arrays.exchange import StoredLeaves
from qsabench.arrays.walk import Leaves, Place, Role, arrays_in
from qsabench.case.case import Function
from qsabench.case.tolerance import Tolerance
from qsabench.checks.attempts import Attempts, Refused
from qsabench.checks.changes import Rank
from qsabench.checks.difference import Extent, difference, extent
from qsabench.checks.failure import fail, users_code
from qsabench.checks.inputs import CannotVary, GuardedInputs
from qsabench.checks.local import Probes
from qsabench.checks.numerics import Numerics, compare
from qsabench.checks.probes import probes_of
from qsabench.checks.reference import far_from_truth
from qsabench.checks.side import BoundSide, Kept
from qsabench.checks.state import state_part
from qsabench.checks.structure import alike, other_structure
from qsabench.checks.variations import GIVEN, Kind, Operand, Variation, variations_of

_NOT_STORED = (
    "is left as it began, although the other side stores its work there. A side that needs no state can say "
    "so with `Candidate(fn, state=lambda: None)`, and `compare_state=False` compares only outputs."
)
# The worst of many inputs is further off than the one on which a limit was chosen.
_SLACK = {Kind.ALIKE: 2, Kind.EDGE: 4, Kind.ANY: 4}


@dataclass
class Expected:
    """The control's outputs on one input, with what has been learned of them."""

    variation: Variation
    kept: Kept
    extents: dict[Place, Extent]
    truth: Leaves | None = None
    probes: Probes | None = None
    judged: dict[str, Numerics] = field(default_factory=dict)

    @property
    def non_finite(self) -> int:
        return sum(each.count - each.finite for each in self.extents.values())


class Judge:
    """A method that takes an `Expected` or a `Variation` is for use while the inputs are that one's."""

    def __init__(
        self,
        control: BoundSide,
        inputs: GuardedInputs,
        tolerance: Tolerance | None,
        reference: BoundSide | None = None,
        domain: Function | None = None,
        attempts: Attempts | None = None,
    ) -> None:
        self.control, self.tolerance, self.inputs = control, tolerance, inputs
        self.attempts, self._reference, self._domain = attempts or Attempts(), reference, domain
        truth = reference.first if reference else None
        self.given = Expected(GIVEN, control.kept, _extents(control.first), truth)
        self._telling: dict[str, Expected | None] = {}
        self._answers = {control.kept.bits: GIVEN.words}
        self._read: set[Operand] = set()
        if truth:
            self._check_reference(truth)

    def held_to(self, control: BoundSide) -> "Judge":
        """A judge with the same terms, whose control is another side."""
        reference = self._reference
        if reference and control.takes_extra_step:
            reference = reference.without_state()
        return Judge(control, self.inputs, self.tolerance, reference, self._domain, self.attempts)

    @cached_property
    def without_state(self) -> "Judge":
        """For a side whose state has another structure than the control's."""
        return self.held_to(self.control.without_state())

    @cached_property
    def operands(self) -> list[Operand]:
        """The input arrays that may be varied."""
        asking = {at for at, array in self.inputs.given.items() if library_of(array).asks_for_gradient(array)}
        held = arrays_in((self.control.fn, self.inputs.values), Role.HELD) if asking else []
        # A forward pass that was run beforehand has saved some of what it computed from those arrays.
        if any(library_of(array).has_history(array) for array in held):
            return [each for each in self.inputs.operands if asking.isdisjoint(each.given)]
        return self.inputs.operands

    @cached_property
    def variations(self) -> list[Variation]:
        return variations_of(self.operands, self.control.draws, is_isolated=bool(self.attempts.note))

    def try_control(self) -> None:
        """Run the control on the inputs that matter most, before any candidate runs.

        Whatever it leaves in a buffer that a candidate shares is then the answer to another input.
        """
        first = [each for each in self.variations if each.rank is Rank.ALWAYS]
        if not any(each.operands for each in first):
            first += [each for each in self.variations if each.change][:1]
        for variation in first:
            if variation.key not in self._telling:
                self._telling[variation.key] = None
                with suppress(CannotVary), self.on(variation):
                    self._telling[variation.key] = expected = self._run_control(variation)
                    if expected:
                        expected.kept.shed()

    @contextmanager
    def on(self, variation: Variation) -> Iterator[None]:
        """A block in which the inputs are those of `variation`. Raises `CannotVary` outside the domain."""
        with self.inputs.varied(variation, self.control.seed):
            with users_code("domain"):
                is_outside = self._domain and variation.operands and not self._domain(*self.inputs.values)
            if is_outside:
                raise CannotVary
            yield

    def expected(self, variation: Variation) -> Expected | None:
        """None for an input that does not count."""
        if variation.key in self._telling:
            return self._telling[variation.key]
        return self._run_control(variation, may_recall=not variation.is_special)

    def reads(self, operand: Operand) -> bool:
        """Whether the control has been seen to respond to `operand`."""
        return operand in self._read

    def compare(self, expected: Expected, outputs: StoredLeaves) -> Numerics:
        # Rechecks, and the configs of a race, mostly give the same bits, which need judging once.
        if (bits := outputs.bits) not in expected.judged:
            is_same = bits == expected.kept.bits
            if is_same and expected is not self.given:
                return Numerics(None)
            ours = outputs if is_same else expected.kept.leaves()
            expected.judged[bits] = self._compare(expected, ours, outputs)
        return expected.judged[bits]

    def can_compare_state(self, side: BoundSide) -> bool:
        return not self.control.takes_extra_step and self.control.state_kinds == side.state_kinds

    def compare_unlike_states(self, compared: Leaves) -> Numerics:
        """What can be said of a state that began as the control's, and ended in another structure."""
        ours, theirs = state_part(self.control.first), state_part(compared)
        if undone := self.control.change.left_undone_in(ours, theirs):
            return Numerics(f"{undone[0]} {_NOT_STORED}")
        shared = alike(ours, theirs)
        parts = ({place: each[place] for place in shared} for each in (ours, theirs))
        return self._compare(replace(self.given, truth=None), *parts) if shared else Numerics(None)

    def compare_own_state(self, side: BoundSide) -> Numerics:
        """What can be said of a state of another kind: only that it stores something."""
        if self.control.change.stored and side.has_state and not (side.change.stored or side.unopened):
            return Numerics(f"Its own state {_NOT_STORED}")
        return Numerics(None)

    def check_control_repeats(self) -> None:
        """Before a candidate is blamed for a difference: whether the control even agrees with itself."""
        once = self.control.again().bits
        twice = self.control.again()
        if once == twice.bits or not (found := self.compare(self.given, twice)).problem:
            return
        advice = (
            "Make the state the same each time, with zeros in place of empty arrays and no timers in it."
            if found.is_in_state
            else "If it keeps a cache, an optimiser or a generator of its own, pass that through `state=`."
        )
        raise fail(
            "invalid",
            "The control gives other outputs in every call, so nothing can be held against it: "
            f"{found.problem} {advice}",
        )

    def _run_control(self, variation: Variation, may_recall: bool = False) -> Expected | None:
        """An input counts only if the control ends on it, responds to it, and stays as finite as it was."""
        again = partial(self.attempts.run, self.control, variation)
        answers, key = self.inputs.answers, (id(self.control.given.fn), self.given.kept.bits, variation.key)
        if may_recall and key in answers:
            found = Expected(variation, Kept(answers[key][0], again), answers[key][1])
        else:
            try:
                found = Expected(variation, Kept(outputs := again(), again), _extents(outputs))
            except Refused:
                return None
            answers[key] = found.kept.bits, found.extents
        # A control that gives only zeros has mostly overflowed or underflowed.
        if found.non_finite > self.given.non_finite or all(each.is_blank for each in found.extents.values()):
            return None
        if variation.is_special:
            return found if self._has_meaning(found, found.kept.leaves()) else None
        if found.kept.bits != self.given.kept.bits:
            self._read.update(variation.operands if len(variation.operands) == 1 else ())
            return found
        # A control that reads an array may still be unmoved by an edge, as a softmax is by a shift.
        is_read = variation.kind is Kind.EDGE and self._read.issuperset(variation.operands)
        return found if is_read or variation.layout else None

    def _has_meaning(self, found: Expected, outputs: Leaves) -> bool:
        """Whether the control does something of its own with a special value, as a softmax does with -inf.

        It does not if it answers as for another one, or if only the elements that hold it change. Among
        equal ones, a choice such as an id is a tie.
        """
        words, given = found.variation.words, self.control.kept.held
        if self._answers.setdefault(found.kept.bits, words) != words or not given:
            return False
        if not all(each.is_float for each in found.extents.values()):
            return False
        place, array = next(iter(found.variation.operands[0].given.items()))
        varied = difference(array, self.inputs.current()[place])
        moves = [difference(given[at], outputs[at]) for at in alike(given, outputs) if is_array(given[at])]
        return any(each.count != varied.count or each.equal < varied.equal for each in moves)

    def _compare(self, expected: Expected, ours: Leaves, theirs: Leaves) -> Numerics:
        kind = Kind.EDGE if expected.variation.kind is Kind.ANY else expected.variation.kind
        probe = partial(self._probes, expected)
        given_size = max((x.largest for x in self.given.extents.values() if x.is_float), default=0)

        def by(tolerance: Tolerance | None) -> Numerics:
            return compare(ours, theirs, tolerance, expected.truth, self._floats, probe, kind, given_size)

        found = by(self._tolerance_for(expected))
        if found.problem and kind is not Kind.GIVEN and (self.tolerance or self._reference):
            if self._reference and not expected.truth:
                with suppress(Refused):
                    truth = self.attempts.run(self._reference, expected.variation)
                    expected.truth = None if other_structure(ours, truth, any_precision=True) else truth
            found = by(self._tolerance_for(expected, self._sensitivity(expected, ours)))
        # It may be the control that overflows at an edge, or loses digits in a long sum.
        may_appeal = found.problem and not self._reference and (kind is Kind.EDGE or not self.tolerance)
        if may_appeal and (wide := self._wider(expected, ours)):
            appeal = compare(wide, theirs, self._tolerance_for(expected), inputs=self._floats, kind=kind)
            found = found if appeal.problem else replace(found, problem=None)
        is_by_default = not (self.tolerance or self._reference or kind is Kind.EDGE)
        if found.problem or found.equal_fraction == 1 or not is_by_default:
            return found
        return replace(found, problem=self.control.change.missed(ours, theirs, self.control.new_state))

    def _wider(self, expected: Expected, ours: Leaves) -> Leaves | None:
        """The control's outputs from wider floats, in the dtypes of `ours`."""
        with suppress(CannotVary, Refused), self.inputs.widened():
            wide = self.attempts.run(self.control, expected.variation, nullcontext)
            if not other_structure(ours, wide, any_precision=True):
                return {at: converted(x, ours[at]) if is_array(x) else x for at, x in wide.items()}
        return None

    def _tolerance_for(self, expected: Expected, sensitivity: float = 1.0) -> Tolerance | None:
        """On other inputs, limits scale with the outputs, and with how far the control magnifies errors."""
        kind, tolerance = expected.variation.kind, self.tolerance
        if kind is Kind.GIVEN or (not tolerance and kind is not Kind.ALIKE):
            return tolerance
        if tolerance and tolerance.is_exact:
            # The control's own bits may depend on a layout, or on how it treats tiny values.
            return tolerance if kind is Kind.ALIKE else None
        sizes = [
            (each.largest, self.given.extents.get(at, each).largest) for at, each in expected.extents.items()
        ]
        growth = max([1, *(now / before for now, before in sizes if before)])
        return (tolerance or Tolerance()).eased(_SLACK[kind], sensitivity, growth)

    def _sensitivity(self, expected: Expected, ours: Leaves) -> float:
        """How many times further than the floats themselves rounding moves the control's outputs."""
        probes = self._probes(expected)
        moves = [
            difference(x, each[at]).relative_rmse
            for each in probes.outputs
            for at, x in ours.items()
            if is_array(x)
        ]
        return max([1, *(move / (2 * probes.step) for move in moves)])

    def _probes(self, expected: Expected) -> Probes:
        if expected.probes is None:
            expected.probes = probes_of(
                self.control, self.inputs, expected.variation, expected.kept.leaves(), self.attempts
            )
        return expected.probes

    def _check_reference(self, truth: Leaves) -> None:
        first = self.control.first
        if problem := other_structure(first, truth, any_precision=True):
            raise fail("invalid", f"The reference does not fit the control: {problem}")
        scale = max((extent(array).largest for array in self._floats if is_float(array)), default=0)
        if problem := far_from_truth(truth, first, scale, partial(self._probes, self.given)):
            raise fail(
                "invalid",
                f"The control is far from the reference, so one of the two is wrong: {problem}. Any "
                "candidate would pass as no further from it. Correct it, or leave it out.",
            )

    @cached_property
    def _floats(self) -> list[Array]:
        """The floats that the control computes from: its inputs or, as for token ids, its weights."""
        return list(filter(is_float, self.inputs.arrays)) or arrays_in(self.control.fn, Role.HELD)


def _extents(outputs: Leaves) -> dict[Place, Extent]:
    return {place: extent(leaf) for place, leaf in outputs.items() if is_array(leaf)}
