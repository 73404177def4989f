"""All that a case's candidates are held to: the control's outputs, the tolerance and the reference."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from qsabench.arrays import Array, is_array, is_float
from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.reach import arrays_behind
from qsabench.arrays.tree import Leaves
from qsabench.case.tolerance import Tolerance
from qsabench.checks.failure import Failed, fail
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.numerics import Numerics, Probes, alike, compare, other_structure
from qsabench.checks.precision import coarsest, precision_of
from qsabench.checks.side import BoundSide, state_part
from qsabench.checks.state import idle_gradients

_PROBES = 3
_NOT_STORED = (
    "is left as it began, although the other side stores its work there. A side that needs no such state "
    "can have its own, with `Candidate(fn, state=...)`, and `compare_state=False` compares only outputs."
)


class Judge:
    """Use it while the inputs are unchanged."""

    def __init__(
        self,
        control: BoundSide,
        inputs: GuardedInputs,
        tolerance: Tolerance | None,
        reference: BoundSide | None,
    ) -> None:
        self._reference, truth = reference, reference.first if reference else None
        if truth and (problem := other_structure(control.first, truth, any_precision=True)):
            raise fail("invalid", f"The reference does not fit the control: {problem}")
        self.control, self.tolerance, self._inputs, self._truth = control, tolerance, inputs, truth
        self._probes: Probes | None = None
        self._judged: dict[str, Numerics] = {}

    @cached_property
    def without_state(self) -> "Judge":
        """For a side whose state has another structure than the control's."""
        reference = self._reference.without_state() if self._reference else None
        return Judge(self.control.without_state(), self._inputs, self.tolerance, reference)

    def can_compare_state(self, compared: Leaves) -> bool:
        ours, theirs = state_part(self.control.first), state_part(compared)
        return not self.control.takes_extra_step and not other_structure(ours, theirs)

    def check_control_repeats(self) -> None:
        """Before a candidate is blamed for a difference: whether the control even agrees with itself."""
        once, twice = self.control.again(), self.control.again()
        if fingerprint(once) == fingerprint(twice) or not (problem := self.against_control(twice).problem):
            return
        advice = (
            "Make the state the same each time, with zeros in place of empty arrays and no timers in it."
            if problem.startswith("state")
            else "If it keeps a cache, an optimiser or a generator of its own, pass that through `state=`."
        )
        raise fail(
            "invalid",
            "The control gives other outputs in every call, so nothing can be held against it: "
            f"{problem} {advice}",
        )

    def against_control(self, outputs: Leaves) -> Numerics:
        # Rechecks, and the configs of a race, mostly give the same bits, which need judging once.
        if (bits := fingerprint(outputs)) not in self._judged:
            self._judged[bits] = self.compare(self.control.first, outputs)
        return self._judged[bits]

    def compare(self, expected: Leaves, outputs: Leaves) -> Numerics:
        found = compare(expected, outputs, self.tolerance, self._truth, self._operands, self._probe)
        if found.problem and not self.tolerance and (idle := idle_gradients(expected, outputs)):
            outputs = outputs | {path: expected[path] for path in idle}
            found = compare(expected, outputs, self.tolerance, self._truth, self._operands, self._probe)
        if found.problem or self.tolerance or self._truth:
            return found
        return replace(found, problem=self.control.change.missed(expected, outputs))

    def compare_unlike_states(self, side: BoundSide, compared: Leaves) -> Numerics:
        """What can be said of a state that began as that of `side`, and ended in another structure."""
        ours, theirs = state_part(side.first), state_part(compared)
        if undone := side.change.left_undone_in(ours, theirs):
            return Numerics(f"{undone[0]} {_NOT_STORED}")
        shared = alike(ours, theirs)
        parts = ({path: each[path] for path in shared} for each in (ours, theirs))
        return self.compare(*parts) if shared else Numerics(None)

    @cached_property
    def _operands(self) -> list[Array]:
        """The floats that the control computes from: its inputs or, as for token ids, its weights."""
        return list(filter(is_float, self._inputs.arrays)) or arrays_behind(self.control.fn)

    def _probe(self) -> Probes:
        """The control's outputs on inputs that are a rounding step away."""
        if self._probes is None:
            first, outputs = self.control.first, []
            # A finer step than an output's own would show nothing but that output's rounding.
            steps = [precision_of(leaf).step for leaf in first.values() if is_array(leaf)]
            step = max(coarsest(self._inputs.arrays).step, *steps)
            # A control may refuse such inputs, and then nothing is learned.
            with suppress(Failed):
                for seed in range(_PROBES):
                    self._inputs.jitter(step, seed)
                    outputs.append(self.control.again())
            self._inputs.restore()
            self._probes = Probes([each for each in outputs if not other_structure(first, each)], step)
        return self._probes
