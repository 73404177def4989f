"""Trying a candidate on other inputs than the given one, and keeping account of what that showed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import cycle, islice

from qsabench.arrays.exchange import StoredLeaves
from qsabench.checks.allowance import Allowance
from qsabench.checks.attempts import Fatal, Refused
from qsabench.checks.changes import Rank
from qsabench.checks.failure import Failed, fail
from qsabench.checks.inputs import CannotVary
from qsabench.checks.judge import Judge
from qsabench.checks.numerics import Numerics
from qsabench.checks.variations import GIVEN, Kind, Operand, Variation

_COMPUTE = "Compute the outputs from the inputs in every call."
_OPT_OUT = "If it need not handle such inputs, say so with `domain=`."
_MOST_UNREAD = 8


class Outcome(Enum):
    """What a candidate did on an input that counts."""

    AGREED = auto()
    # Its outputs are still right for the given input, as when it holds a packed copy of the varied array.
    IGNORED = auto()
    DIFFERED = auto()
    REFUSED = auto()
    # The control gave nothing to hold it to.
    UNJUDGED = auto()


@dataclass(frozen=True)
class Sighting:
    """With `has_moved`, the candidate's outputs are not those that it gave on the given input."""

    variation: Variation
    outcome: Outcome
    numerics: Numerics
    has_moved: bool = False


@dataclass(frozen=True)
class Rival:
    """A candidate, or a gate's head. `run` gives its outputs while the inputs are a variation's.

    `bits` are those on the given input. `rebuilt` does what `run` does, after building the side anew.
    """

    run: Callable[[Variation], StoredLeaves]
    bits: str
    rebuilt: Callable[[Variation], StoredLeaves] | None = None


class Survey:
    """Raises `Failed` for a difference on an alike input and, if it `is_strict`, on any other.

    `narrow` has the differences on edges. `followed` has the inputs to which the candidate responded rightly.
    Without `variations`, it only repeats the given ones.
    """

    def __init__(
        self,
        judge: Judge,
        rival: Rival,
        variations: Sequence[Variation] | None,
        seconds: Callable[[], float],
        is_strict: bool,
    ) -> None:
        self._judge, self._rival, self._seconds, self._is_strict = judge, rival, seconds, is_strict
        self.varies, self._variations = variations is not None, variations or []
        self.checked: list[str] = []
        self.refused: list[str] = []
        self.narrow: list[Sighting] = []
        self.dependent: list[str] = []
        self._dependent: set[Operand] = set()
        self.followed: list[Variation] = []
        self.prepared: dict[Operand, Sighting] = {}
        self.blank = {place for place, each in judge.given.extents.items() if each.is_blank}
        self.has_moved = False
        self._doubt: Sighting | None = None
        self._tried: set[str] = set()

    def try_most_telling(self) -> None:
        """The few inputs that come before the timing."""
        self._try_each(each for each in self._variations if each.rank is Rank.ALWAYS)

    def try_others(self, allowed_s: float, last: Rank = Rank.USUAL) -> None:
        """The rest, for as long as is allowed. Then it settles what the candidate has ignored."""
        allowance = Allowance(allowed_s, self._seconds)
        for variation in (each for each in self._variations if Rank.ALWAYS < each.rank <= last):
            is_needed = (self._doubt and variation.kind is Kind.ALIKE) or self._shows_nothing
            if is_needed or allowance.has_room(2 * self._judge.control.quickest_run_seconds):
                with allowance.step():
                    self._try_each([variation])
        self.require_response()
        if self._doubt and self._doubt.outcome is Outcome.DIFFERED and not self.prepared:
            self._accuse(self._doubt)
        for operand, ignored in list(self.prepared.items()):
            self._check_prepared(operand, ignored)
        if self._shows_nothing:
            raise fail(
                "invalid",
                "The outputs are all zeros or not finite, on every input that was tried, so agreement shows "
                "nothing. Look for overflow, underflow, and inputs or weights that are zero.",
            )

    def require_response(self) -> None:
        """Refuse a candidate whose outputs stay as they are whichever array is changed."""
        for variation in self._variations:
            if variation.kind is Kind.ANY and not self.has_moved:
                self._try_each([variation])
        if self.prepared and not self.has_moved and self._judge.inputs.can_all_be_written():
            why = "its outputs stayed the same when the inputs changed, and the control's did not"
            raise fail("invalid", f"The candidate returns a cached answer: {why}. {_COMPUTE}")

    def recheck(self, most: int, allowed_s: float) -> None:
        """Go round the inputs, so that an answer which is wrong or old only now and then shows."""
        end = self._seconds() + allowed_s
        inputs = [*self.followed[:1], GIVEN, *(x for x in self.followed[1:] if x.rank is Rank.ALWAYS)]
        for number, variation in zip(range(most), cycle(inputs)):
            found = self._sighting(variation)
            if found and found.outcome in (Outcome.DIFFERED, Outcome.IGNORED):
                self._judge.check_control_repeats()
                raise self._mismatch(found, "Right at first, but wrong after the timing")
            if variation is GIVEN and number and self._seconds() > end:
                break

    @cached_property
    def read_alone(self) -> list[str]:
        """The arrays that only the candidate reads, such as a saved mean. They may depend on the others."""
        changes = (x for x in self._variations if x.kind is Kind.ANY and not self._judge.reads(x.operands[0]))
        found = map(self._sighting, islice(changes, _MOST_UNREAD))
        return [
            x.variation.operands[0].name for x in found if x and x.has_moved and x.outcome is Outcome.UNJUDGED
        ]

    @property
    def _shows_nothing(self) -> bool:
        places = [place for place, each in self._judge.given.extents.items() if each.count]
        return self.varies and bool(places) and self.blank.issuperset(places)

    def _try_each(self, variations: Iterable[Variation]) -> None:
        for variation in variations:
            settled = {place for operand in (*self._dependent, *self.prepared) for place in operand.given}
            is_settled = any(not settled.isdisjoint(operand.given) for operand in variation.operands)
            if variation.key not in self._tried and not is_settled:
                self._tried.add(variation.key)
                if found := self._sighting(variation):
                    self._record(found)

    def _sighting(self, variation: Variation, is_rebuilt: bool = False) -> Sighting | None:
        """None if the input does not count."""
        judge, run = self._judge, self._rival.rebuilt if is_rebuilt else self._rival.run
        assert run
        try:
            with judge.on(variation):
                expected = judge.given if variation is GIVEN else judge.expected(variation)
                # The candidate may read an array that the control does not, such as a copy in its library.
                if not expected and variation.kind is not Kind.ANY:
                    return None
                outputs = run(variation)
                numerics = judge.compare(expected, outputs) if expected else Numerics(None)
        except CannotVary:
            return None
        except Refused as refusal:
            outcome = Outcome.DIFFERED if isinstance(refusal, Fatal) else Outcome.REFUSED
            return Sighting(variation, outcome, Numerics(str(refusal)))
        if numerics.problem and variation.change and not judge.compare(judge.given, outputs).problem:
            return Sighting(variation, Outcome.IGNORED, numerics)
        if expected and not numerics.problem:
            self.blank -= {place for place, each in expected.extents.items() if not each.is_blank}
        has_moved = variation.change is not None and outputs.bits != self._rival.bits
        outcome = Outcome.DIFFERED if numerics.problem else Outcome.AGREED if expected else Outcome.UNJUDGED
        return Sighting(variation, outcome, numerics, has_moved)

    def _record(self, found: Sighting) -> None:
        variation, outcome = found.variation, found.outcome
        is_read = any(variation.operands == each.operands for each in self.followed)
        self.has_moved |= found.has_moved
        if len(variation.operands) > 1 and outcome is not Outcome.AGREED:
            # One array at a time shows which it is, and whether that one was prepared.
            self._doubt = found
        elif outcome is Outcome.IGNORED and not is_read and variation.operands[0] in self._judge.operands:
            self.prepared[variation.operands[0]] = found
        elif variation.kind is Kind.ANY:
            if found.has_moved and outcome is Outcome.AGREED:
                self.followed.append(variation)
        elif outcome is Outcome.REFUSED:
            self.refused.append(variation.name)
        else:
            self.checked.append(variation.name)
            if outcome is not Outcome.AGREED:
                self._accuse(found)
            elif found.has_moved:
                self.followed.append(variation)

    def note_difference(self, variation: Variation, numerics: Numerics) -> None:
        """For an edge that was tried elsewhere."""
        self._accuse(Sighting(variation, Outcome.DIFFERED, numerics))

    def _accuse(self, found: Sighting, is_rebuilt: bool = False) -> None:
        """A difference that another draw does not repeat was a near tie, or else the array was prepared."""
        variation, worst = found.variation, found.numerics.worst
        is_rebuilt |= found.outcome is Outcome.IGNORED and self._rival.rebuilt is not None
        again = self._sighting(variation.drawn_again(), is_rebuilt) if variation.operands else None
        if again and again.outcome is Outcome.AGREED:
            return
        if variation.change and self.read_alone:
            self.dependent.append(variation.name)
            self._dependent.update(variation.operands)
            return
        is_first_to_show = worst is not None and worst.output in map(str, self.blank)
        if variation.kind is Kind.ALIKE or self._is_strict or is_first_to_show:
            self._judge.check_control_repeats()
            raise self._mismatch(found, "Right on the given inputs, but wrong")
        self.narrow.append(found)

    def _check_prepared(self, operand: Operand, ignored: Sighting) -> None:
        """A side that is built from its inputs is built again. Any other is taken at its word."""
        if (variation := ignored.variation).kind is Kind.ANY:
            return
        if self._reads(operand):
            del self.prepared[operand]
            self.checked.append(variation.name)
            self._accuse(ignored)
            return
        found = self._sighting(variation, is_rebuilt=True) if self._rival.rebuilt else None
        if found and found.outcome is Outcome.DIFFERED:
            self._accuse(found, is_rebuilt=True)
        elif self._is_forgotten(operand) and (not found or found.outcome is Outcome.IGNORED):
            message = (
                f"The candidate ignores {operand.name}, which is right only while that is constant. If it "
                "prepares that array beforehand, build it with `Deferred`."
            )
            raise fail("mismatch", message, counterexample=variation.name)

    def _is_forgotten(self, operand: Operand) -> bool:
        """Whether it is a constant, and no part of an argument that was prepared whole, such as a module."""
        arguments = {place.route[:1] for x in self.prepared if not x.traits.is_constant for place in x.given}
        return operand.traits.is_constant and any(place.route[:1] not in arguments for place in operand.given)

    def _reads(self, operand: Operand) -> bool:
        """Whether any change moves the candidate. One that takes only a sum misses a change of order."""
        changes = (x for x in self._variations if x.kind is Kind.ANY and x.operands == (operand,))
        found = (self._sighting(each) for each in changes)
        return any(each and each.has_moved and each.outcome is not Outcome.UNJUDGED for each in found)

    def _mismatch(self, found: Sighting, lead: str) -> Failed:
        variation, problem = found.variation, found.numerics.problem
        where = "" if variation is GIVEN else f" on {variation.name}"
        advice = f" {_OPT_OUT}" if variation.operands else ""
        message = f"{lead}{where}: {problem}{advice}"
        return fail("mismatch", message, numerics=found.numerics, counterexample=variation.name)
