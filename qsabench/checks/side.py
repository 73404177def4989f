"""A control or a candidate, bound to its inputs and its kind of state."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

from qsabench.arrays import at_work, by_library, finish, is_array, seed_generators, snapshot, without_traces
from qsabench.arrays.reach import state_leaves
from qsabench.arrays.tree import Leaves, output_leaves
from qsabench.case.case import Candidate, Case
from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.state import StateChange
from qsabench.clocks.calls import Workload
from qsabench.clocks.wall import Clock


class BoundSide:
    """Making one makes its first run: the case's `steps` calls, on one new state if it has any.

    `first` is a copy of what is compared of that run, and `outputs` are the last call's own arrays and
    constants. `example` has an array for each library and device in use. `work` is for a clock to time.
    """

    def __init__(
        self, who: str, side: Candidate, case: Case, inputs: GuardedInputs, wall: Clock, seed: int = 0
    ) -> None:
        self.who, self._inputs, self._view, self._seed = who, inputs, case.view, seed
        self.fn = without_traces(side.fn, inputs.arrays)
        self.kind_of_state = self._make_state = side.state or case.state
        self._steps, self._wall = case.steps, wall
        self._compares_state, self.takes_extra_step = case.compare_state, False
        self.first_call_ms: float | None = None
        start = self._seeded_state()
        self.change = StateChange(_arrays_of(start))
        self.first, self.outputs, state = self._observed_run(start)
        self.change.end(state)
        if inputs.are_changed():
            raise changed_inputs(who)
        if self._make_state:
            if case.compare_state:
                self.change.refuse_reuse(state, _arrays_of(self._seeded_state()))
            self._make_state = partial(self.change.with_own_buffers, self._make_state)
        self.state_bytes = sum(array.nbytes for array in state.values())
        self.example = at_work([*self.outputs.values(), *_one_of_each_kind(state)], inputs.arrays)
        self.work = Workload(
            self.fn, inputs.values, self.example, self._make_state, self._steps, not case.compare_state
        )

    def run(self) -> Leaves:
        """One untimed run. Returns the last call's own outputs."""
        state = self._new_state()
        for _ in range(self._steps):
            # Outputs that are still held would keep MLX from updating a buffer in place.
            outputs: Leaves = {}
            outputs = self._call(state)[1]
        return outputs

    def again(self) -> Leaves:
        """What is compared of one more run."""
        return self._observed_run(self._seeded_state())[0]

    def without_state(self) -> "BoundSide":
        """For a state that cannot be compared. One more step then shows whether it holds what it should."""
        side = copy.copy(self)
        side.takes_extra_step = True
        side.first = self.first if self.takes_extra_step else side.again()
        return side

    def _observed_run(self, state: tuple[Any, ...]) -> tuple[Leaves, Leaves, Leaves]:
        """What is compared, the last call's own outputs, and the arrays of the final state."""
        compared = Leaves()
        for step in range(1, self._steps + self.takes_extra_step + 1):
            returned, outputs = self._call(state)
            lead = f"step {step} " if step > 1 else ""
            compared |= {lead + path: leaf for path, leaf in self._compared(returned)}
        final = _arrays_of(state)
        if self._compares_state and not self.takes_extra_step:
            compared |= {path: snapshot(array) for path, array in final.items()}
        if not any(map(is_array, compared.values())):
            why = "the states cannot be compared" if final else "its state has none"
            raise fail("invalid", f"The {self.who} returned no arrays, and {why}. Return a result.")
        return compared, outputs, final

    def _seeded_state(self) -> tuple[Any, ...]:
        seed_generators(self._seed)
        # Two kinds of state may draw different amounts from the generators.
        if state := self._new_state():
            seed_generators(self._seed)
        return state

    def _new_state(self) -> tuple[Any, ...]:
        """The arguments that follow the inputs."""
        if self._make_state is None:
            return ()
        with users_code(f"{self.who}'s state function"):
            state = self._make_state()
            finish(array for _, array in state_leaves(state))
        return (state,)

    def _call(self, state: tuple[Any, ...]) -> tuple[Any, Leaves]:
        """What one call returns, and its arrays and constants, evaluated together with the state."""
        with users_code(self.who):
            start = self._wall.seconds() if self.first_call_ms is None else None
            returned = self.fn(*self._inputs.values, *state)
            outputs = {} if state and returned is None else output_leaves(returned)
            finish([*outputs.values(), *(array for _, array in state_leaves(state))])
        if start is not None:
            self.first_call_ms = (self._wall.seconds() - start) * 1e3
        return returned, outputs

    def _compared(self, returned: Any) -> Iterator[tuple[str, Any]]:
        """It is a copy, since a function may reuse its output buffer."""
        if returned is not None:
            with users_code("view"):
                found = output_leaves(self._view(returned) if self._view else returned)
                finish(found.values())
            yield from ((path, snapshot(leaf) if is_array(leaf) else leaf) for path, leaf in found.items())


def _arrays_of(state: tuple[Any, ...]) -> Leaves:
    return dict(state_leaves(state[0])) if state else {}


def state_part(compared: Leaves) -> Leaves:
    return {path: leaf for path, leaf in compared.items() if path.startswith("state")}


def changed_inputs(who: str) -> Failed:
    return fail(
        "invalid",
        f"The {who} changed its inputs, so later calls do other work. Pass what it is meant to change, "
        "such as a cache or an output buffer, through `state=`.",
    )


def _one_of_each_kind(state: Leaves) -> Iterator[Any]:
    """The smallest array of each library and device, so that the rest of the state can be freed."""
    for arrays in by_library(state.values()).values():
        by_size = sorted(arrays, key=lambda array: -array.nbytes)
        yield from {str(getattr(array, "device", "")): array for array in by_size}.values()
