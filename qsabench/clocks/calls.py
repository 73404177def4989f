"""What a clock spans: calling a function, and waiting until its work is really done."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qsabench.arrays import at_work, by_library
from qsabench.arrays.library import OnOutputs
from qsabench.arrays.tree import collect, leaves, output_leaves

# Calls the function so many times, waits for all of the work, and returns the last outputs.
Call = Callable[[int], Any]


def timed_call(fn: Callable[..., Any], inputs: Sequence[Any], example: Any) -> Call:
    """`example` is an earlier output, which shows the libraries and devices to wait for."""
    groups = by_library(at_work(output_leaves(example).values(), (leaf for _, leaf in leaves(inputs))))
    kinds = tuple(library.array_type for library in groups)
    submit = _in_turn(library.submitter(arrays) for library, arrays in groups.items())
    wait = _in_turn(library.waiter(arrays) for library, arrays in groups.items())

    def call_eager(repeats: int) -> Any:
        while repeats > 1:
            fn(*inputs)
            repeats -= 1
        outputs = fn(*inputs)
        if wait:
            wait(outputs)
        return outputs

    def call_lazy(repeats: int) -> Any:
        assert submit and wait
        # Each call is submitted by itself: in one graph, MLX would run the repeats side by side.
        while repeats:
            outputs = fn(*inputs)
            arrays = outputs if type(outputs) in kinds else collect(outputs, kinds, [])
            submit(arrays)
            repeats -= 1
        wait(arrays)
        return outputs

    return call_lazy if submit else call_eager


def _in_turn(functions: Iterable[OnOutputs | None]) -> OnOutputs | None:
    """The given functions as one. A single one is not wrapped, since the clock would count the wrapper."""
    given = list(filter(None, functions))
    if len(given) > 1:
        return lambda arrays: [function(arrays) for function in given]
    return given[0] if given else None
