"""All that a case's candidates are held to: the control's outputs, the tolerance and the reference."""

from contextlib import suppress

from qsabench.arrays import is_array
from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.tree import Leaves
from qsabench.case.tolerance import Tolerance
from qsabench.checks.failure import Failed, fail
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.numerics import Numerics, Probes, compare, other_structure
from qsabench.checks.precision import coarsest, precision_of
from qsabench.checks.side import BoundSide

_PROBES = 3


class Judge:
    """`truth` is what the reference returned, if the case has one. Use it while the inputs are unchanged."""

    def __init__(
        self, control: BoundSide, inputs: GuardedInputs, tolerance: Tolerance | None, truth: Leaves | None
    ) -> None:
        if truth and (problem := other_structure(control.first, truth, any_precision=True)):
            raise fail("invalid", f"The reference does not fit the control: {problem}")
        self.control, self.tolerance, self._inputs, self._truth = control, tolerance, inputs, truth
        self._probes: Probes | None = None
        self._judged: dict[str, Numerics] = {}

    def against_control(self, outputs: Leaves) -> Numerics:
        # Rechecks, and the configs of a race, mostly give the same bits, which need judging once.
        if (bits := fingerprint(outputs)) not in self._judged:
            self._judged[bits] = self.compare(self.control.first, outputs)
        return self._judged[bits]

    def compare(self, expected: Leaves, outputs: Leaves) -> Numerics:
        return compare(expected, outputs, self.tolerance, self._truth, self._inputs.arrays, self._probe)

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
