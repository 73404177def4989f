"""A control or a candidate, bound to its inputs."""

from collections.abc import Callable
from typing import Any

from qsabench.arrays import at_work, finish, is_array, snapshot, without_traces
from qsabench.arrays.tree import Leaves, output_leaves
from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.calls import timed_call
from qsabench.clocks.wall import Clock


class BoundSide:
    """Making one makes its first call.

    `example` is what that call returned, `outputs` its arrays and constants, and `first` a copy of what is
    compared of them. `call` is for a clock to time.
    """

    def __init__(
        self,
        who: str,
        fn: Callable[..., Any],
        inputs: GuardedInputs,
        view: Callable[[Any], Any] | None,
        wall: Clock,
    ) -> None:
        fn = without_traces(fn, inputs.arrays)
        self.who, self._fn, self._inputs, self._view = who, fn, inputs, view
        start = wall.seconds()
        self.example = self.run()
        self.first_call_ms = (wall.seconds() - start) * 1e3
        if inputs.are_changed():
            raise changed_inputs(who)
        self.outputs = output_leaves(self.example)
        self.at_work = at_work(self.outputs.values(), inputs.arrays)
        self.first = self.compared(self.example)
        self.call = timed_call(fn, inputs.values, self.example)

    def run(self) -> Any:
        """One untimed call's outputs, evaluated."""
        with users_code(self.who):
            outputs = self._fn(*self._inputs.values)
            finish(output_leaves(outputs).values())
        return outputs

    def again(self) -> Leaves:
        """What is compared of one more call."""
        return self.compared(self.run())

    def compared(self, outputs: Any) -> Leaves:
        """What is compared of `outputs`. It is a copy, since a function may reuse its output buffer."""
        with users_code("view"):
            found = output_leaves(self._view(outputs) if self._view else outputs)
            finish(found.values())
        return {path: snapshot(leaf) if is_array(leaf) else leaf for path, leaf in found.items()}


def changed_inputs(who: str) -> Failed:
    return fail(
        "invalid",
        f"The {who} changed its inputs, so later calls do other work. Write to a new array, and keep "
        "output buffers out of `inputs`.",
    )
