"""A control or a candidate, bound to its inputs and its kind of state."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from qsabench.arrays import (
    Array,
    at_work,
    by_library,
    finish,
    generators_kept,
    has_drawn_since,
    is_array,
    seed_generators,
    snapshot,
    without_traces,
)
from qsabench.arrays.exchange import StoredLeaves
from qsabench.arrays.fingerprint import quick_summary
from qsabench.arrays.library import Gradient
from qsabench.arrays.walk import Leaves, Place, Role, Routes, output_leaves, state_leaves, unopened
from qsabench.case.case import Candidate, Case
from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.state import StateChange
from qsabench.checks.structure import kind_of
from qsabench.clocks.calls import Workload
from qsabench.clocks.wall import Clock

# Outputs of more bytes are computed again when they are needed, so that few copies exist at a time.
_MOST_KEPT_BYTES = 2**27
# With the inputs' own seed, a random state would hold the same values as a random input.
_STATE_SEED = 0x5BD1E995
# A side whose run takes this many seconds is slow. Its checks then make each run serve several ends.
_SLOW_SECONDS = 0.25

# Gives a block in which a new state's arrays are changed a little.
Disturbance = Callable[[list[Array]], AbstractContextManager[object]]


class Kept:
    """What is `compared` of one run, or only its bits. `again` makes it anew, on the same input."""

    def __init__(self, compared: StoredLeaves | str, again: Callable[[], StoredLeaves]) -> None:
        self.bits, self._again = compared if isinstance(compared, str) else compared.bits, again
        self.held = None if isinstance(compared, str) else compared

    def leaves(self) -> StoredLeaves:
        found = self.held or self._again()
        self.shed()
        return found

    def shed(self) -> None:
        """Let go of outputs that are too large to keep."""
        if self.held and self.held.held_bytes > _MOST_KEPT_BYTES:
            self.held = None


class BoundSide:
    """Making one makes its first run: the case's `steps` calls, on one new state if it has any.

    `outputs` are the last call's own arrays and constants. `example` has an array for each library and device
    in use. `work` is for a clock to time. `gradients` are the places of the inputs' gradients that are
    compared. By default, those are the ones that it leaves on its inputs and does not return.
    """

    def __init__(
        self,
        who: str,
        side: Candidate,
        case: Case,
        inputs: GuardedInputs,
        wall: Clock,
        seed: int = 0,
        gradients: list[Place] | None = None,
    ) -> None:
        self.who, self.given, self.gradients, self.takes_extra_step = who, side, gradients, False
        self.fn = without_traces(side.fn, inputs.arrays)
        self.kind_of_state = self._make_state = side.state or case.state
        self._case, self._inputs, self._wall, self.seed = case, inputs, wall, seed
        self._routes = {role: Routes(role) for role in (Role.OUTPUT, Role.STATE)}
        self.first_call_ms: float | None = None
        self._peak_bytes: int | None = None
        self._is_weighed = False

        twin = self.new_state() if case.compare_state else {}
        start = self._seeded_state()
        self.change = StateChange(self._arrays_of(start), twin)
        del twin
        began = wall.seconds()
        compared, self.outputs = self._observed(start)
        self.first_run_seconds = self.quickest_run_seconds = wall.seconds() - began
        self.draws = has_drawn_since(seed)
        self.kept, final = Kept(compared, self.again), self._arrays_of(start)
        del compared
        self.change.end(final, self.new_state)
        if inputs.are_changed():
            raise changed_inputs(who)
        self.has_state = bool(start) and start[0] is not None
        self.state_kinds = {at: kind_of(array) for at, array in final.items()} if case.compare_state else {}
        self.unopened = unopened(start[0], Role.STATE) if start else []
        self.state_bytes = sum(array.nbytes for array in final.values())
        self.example = at_work([*self.outputs.values(), *_one_of_each_kind(final)], inputs.arrays)
        timed_state = side.timed_state or self._make_state
        make_state = timed_state and partial(self.change.with_own_buffers, timed_state)
        self.work = Workload(
            self.fn, inputs.values, self.example, make_state, case.steps, not case.compare_state, self._routes
        )

    @property
    def first(self) -> StoredLeaves:
        """What is compared of the first run. Ask for it only while the inputs hold their own values."""
        return self.kept.leaves()

    @property
    def is_slow(self) -> bool:
        return self.quickest_run_seconds >= _SLOW_SECONDS

    def peak_bytes(self) -> int | None:
        """The most memory that a run adds, where its library tells."""
        if not self._is_weighed:
            self.run()
        return self._peak_bytes

    def run(self) -> Leaves:
        """One untimed run, of which the first is also weighed. Returns the last call's own outputs."""
        runs = list[Leaves]()
        if not self._is_weighed:
            library, example = next(iter(by_library(self.example).items()))
            self._peak_bytes = library.peak_memory(lambda: runs.append(self._run()), example)
            self._is_weighed = True
        # A library that cannot tell the peak makes no run.
        return runs[0] if runs else self._run()

    def _run(self) -> Leaves:
        state = self._new_state()
        for _ in range(self._case.steps):
            # Outputs that are still held would keep MLX from updating a buffer in place.
            outputs: Leaves = {}
            outputs = self._call(state)[1]
        return outputs

    def again(self, seeds: bool = True, disturb: Disturbance | None = None) -> StoredLeaves:
        """What is compared of one more run. Without `seeds`, it is of the run after that."""
        if not seeds:
            self._call(self._seeded_state())
        start, state = self._wall.seconds(), self._seeded_state() if seeds else self._unseeded_state()
        with disturb(list(self._arrays_of(state).values())) if disturb else nullcontext():
            compared = self._observed(state)[0]
        self.quickest_run_seconds = min(self.quickest_run_seconds, self._wall.seconds() - start)
        return compared

    def new_state(self) -> dict[Place, Array]:
        """The arrays that a run starts from."""
        return self._arrays_of(self._seeded_state())

    def running(self, other: Candidate) -> "BoundSide":
        """This side with the function and the state of `other`, for `again`."""
        side = copy.copy(self)
        side.fn, side._make_state = (
            without_traces(other.fn, self._inputs.arrays),
            other.state or self._case.state,
        )
        return side

    def without_state(self) -> "BoundSide":
        """For a state that cannot be compared. One more step then shows whether it holds what it should."""
        if self.takes_extra_step:
            return self
        side = copy.copy(self)
        side.takes_extra_step = True
        side.kept = Kept(side.again(), side.again)
        return side

    def _observed(self, state: tuple[Any, ...]) -> tuple[StoredLeaves, Leaves]:
        """What is compared of a run, and the last call's own outputs."""
        compared = StoredLeaves()
        for step in range(1, self._case.steps + self.takes_extra_step + 1):
            with ExitStack() as stack:
                libraries = by_library(self._inputs.arrays).items()
                watched = [stack.enter_context(each.watching_gradients(x)) for each, x in libraries]
                returned = outputs = None
                returned, outputs = self._call(state)
            gradients = {key: gradient for each in watched for key, gradient in each.items()}
            for place, leaf in (*self._viewed(returned, outputs), *self._gradients(gradients, outputs)):
                # It is a copy, since a function may reuse its output buffer.
                compared.add(replace(place, step=step), snapshot(leaf) if is_array(leaf) else leaf)
        final = self._arrays_of(state)
        if self._case.compare_state and not self.takes_extra_step:
            for place, array in final.items():
                compared.add(place, snapshot(array))
        if not any(map(is_array, compared.values())):
            why = "the states cannot be compared" if final else "its state has none"
            raise fail("invalid", f"The {self.who} returned no arrays, and {why}. Return a result.")
        assert outputs is not None
        return compared, outputs

    def _seeded_state(self) -> tuple[Any, ...]:
        seed_generators(self.seed ^ _STATE_SEED)
        state = self._new_state()
        seed_generators(self.seed)
        return state

    def _unseeded_state(self) -> tuple[Any, ...]:
        with generators_kept():
            return self._seeded_state()

    def _new_state(self) -> tuple[Any, ...]:
        """The arguments that follow the inputs."""
        if self._make_state is None:
            return ()
        with users_code(f"{self.who}'s state function"):
            state = (self._make_state(),)
            finish(self._arrays_of(state).values())
        return state

    def _arrays_of(self, state: tuple[Any, ...]) -> dict[Place, Array]:
        found = state_leaves(state[0]) if state else {}
        self._routes[Role.STATE].learn(found.items())
        return found

    def _call(self, state: tuple[Any, ...]) -> tuple[Any, Leaves]:
        """What one call returns, and its arrays and constants, evaluated together with the state."""
        with users_code(self.who):
            start = self._wall.seconds() if self.first_call_ms is None else None
            returned = self.fn(*self._inputs.values, *state)
            outputs = {} if state and returned is None else output_leaves(returned)
            finish([*outputs.values(), *self._arrays_of(state).values()])
        if start is not None:
            self.first_call_ms = (self._wall.seconds() - start) * 1e3
        self._routes[Role.OUTPUT].learn(outputs.items())
        return returned, outputs

    def _viewed(self, returned: Any, outputs: Leaves) -> Iterator[tuple[Place, Any]]:
        if returned is not None and self._case.view:
            with users_code("view"):
                outputs = output_leaves(self._case.view(returned))
                finish(outputs.values())
        yield from outputs.items()

    def _gradients(self, found: dict[int, Gradient], outputs: Leaves) -> Iterator[tuple[Place, Array]]:
        places = {
            replace(at, is_gradient=True): found[id(x)]
            for at, x in self._inputs.given.items()
            if id(x) in found
        }
        if self.gradients is None:
            returned = [quick_summary(leaf) for leaf in outputs.values()] if places else []
            self.gradients = [
                at
                for at, each in places.items()
                if each.is_left and quick_summary(each.values) not in returned
            ]
        yield from ((place, places[place].values) for place in self.gradients if place in places)


def changed_inputs(who: str) -> Failed:
    return fail(
        "invalid",
        f"The {who} changed its inputs, so later calls do other work. Pass what it is meant to change, "
        "such as a cache or an output buffer, through `state=`.",
    )


def _one_of_each_kind(state: Leaves) -> Iterator[Array]:
    """One element for each library and device, so that the state itself can be freed."""
    for library, arrays in by_library(state.values()).items():
        for array in {str(getattr(array, "device", "")): array for array in arrays}.values():
            with library.working_on(array):
                finish(
                    [element := library.duplicate(array[(slice(1),) * array.ndim] if array.ndim else array)]
                )
            yield element
