"""What a clock spans: calling a function, and waiting until its work is really done."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle, islice, repeat
from typing import Any

from qsabench.arrays import Array, by_library, finish, library_of
from qsabench.arrays.library import GPU_CACHE_BYTES, OnOutputs
from qsabench.arrays.walk import Role, Routes
from qsabench.arrays.writing import with_arrays

# Makes so many calls, waits for all of the work, and returns the last outputs.
Call = Callable[[int], Any]


class Workload:
    """`fn(*inputs)`, as a clock times it. The arrays in `example` show the libraries and devices to wait for.

    With `make_state`, each `steps` calls share a new state as their last argument. It is evaluated with each
    call's outputs, or with the last one's if `outputs_read_state`. `on_start` is told whenever the work is
    about to run. `routes` lead to the arrays of the outputs and the state. Without them, `fn` returns an
    array or a list of arrays.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        inputs: Sequence[Any],
        example: Iterable[Any],
        make_state: Callable[[], Any] | None = None,
        steps: int = 1,
        outputs_read_state: bool = False,
        routes: Mapping[Role, Routes] | None = None,
    ) -> None:
        self.make_state, self.steps = make_state, steps
        # Finding the arrays in a model's caches takes the host 1% of a decode step on a fast GPU.
        self._state_every = steps if outputs_read_state else 1
        self.on_start: Callable[[], object] | None = None
        self._fn, self._inputs, self._routes = fn, tuple(inputs), routes
        groups = by_library(example)
        self._libraries = list(groups)
        self._kinds = tuple(library.array_type for library in groups)
        self._wait = _in_turn(library.waiter(arrays) for library, arrays in groups.items())
        self._calls = {
            False: self._looped(_in_turn(library.queue(arrays) for library, arrays in groups.items()), False),
            True: self._looped(
                _in_turn(library.submitter(arrays) for library, arrays in groups.items()), True
            ),
        }
        self._arguments: list[tuple[Any, ...]] = []

    @property
    def is_asynchronous(self) -> bool:
        return self._wait is not None

    def ready(self, repeats: int, waits: bool = False, rotation: Sequence[tuple[Any, ...]] = ()) -> Call:
        """Prepare for `repeats` calls, outside the clock. With `waits`, each is waited for before the next.

        The calls take their inputs from `rotation` in turn, if it is given.
        """
        self.release()
        if self.make_state or rotation:
            self._arguments = list(islice(cycle(rotation or [self._inputs]), repeats))
        if self.make_state:
            if self.on_start:
                self.on_start()
            states = [self.make_state() for _ in range(0, repeats, self.steps)]
            finish([array for state in states for array in self._arrays((), state)])
            self._arguments = [(*each, states[at // self.steps]) for at, each in enumerate(self._arguments)]
        call = self._calls[waits]
        for library in self._libraries:
            call = library.kept_apart(self, call)
        return call

    def release(self) -> None:
        """Free the states. It is left until after the clock has stopped."""
        self._arguments = []

    def _arrays(self, outputs: Any, *state: Any) -> Any:
        if not self._routes:
            return outputs
        found = self._routes[Role.OUTPUT].gather(outputs, self._kinds, [])
        return self._routes[Role.STATE].gather(state[0], self._kinds, found) if state else found

    def _looped(self, submit: OnOutputs | None, waits: bool) -> Call:
        fn, inputs, kinds, wait, arrays_of = self._fn, self._inputs, self._kinds, self._wait, self._arrays
        stateful, every = self.make_state is not None, self._state_every

        def call(repeats: int) -> Any:
            if self.on_start:
                self.on_start()
            left = repeats
            for arguments in self._arguments or repeat(inputs, repeats):
                # Outputs that are still held would keep MLX from updating a buffer in place.
                outputs = arrays = None
                outputs = arrays = fn(*arguments)
                left -= 1
                if submit or (wait and (waits or not left)):
                    if stateful and left % every == 0:
                        arrays = arrays_of(outputs, arguments[-1])
                    elif type(outputs) not in kinds:
                        arrays = arrays_of(outputs)
                    # Each call is submitted by itself: in one graph, MLX would run the repeats side by side.
                    if submit:
                        submit(arrays)
                    if wait and (waits or not left):
                        wait(arrays)
            return outputs

        return call


def copies_of(inputs: tuple[Any, ...], arrays: Sequence[Array], most: int) -> list[tuple[Any, ...]]:
    """Up to `most` copies of `inputs`, each with its own `arrays`: enough to outgrow any cache."""
    count = min(most, GPU_CACHE_BYTES // max(1, sum(array.nbytes for array in arrays)) + 1)
    copies = [inputs]
    while len(copies) < count:
        duplicates = {id(array): library_of(array).duplicate(array) for array in arrays}
        finish(duplicates.values())
        copies.append(with_arrays(inputs, duplicates))
    return copies


def _in_turn(functions: Iterable[OnOutputs | None]) -> OnOutputs | None:
    """The given functions as one. A single one is not wrapped, since the clock would count the wrapper."""
    given = list(filter(None, functions))
    if len(given) > 1:
        return lambda arrays: [function(arrays) for function in given]
    return given[0] if given else None
