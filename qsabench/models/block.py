"""Recording one block inside a larger model, with the arguments that the model gives it."""

from collections.abc import Callable
from typing import Any

from qsabench.arrays.mlx_compile import uncompiled
from qsabench.base.errors import InputError
from qsabench.capture.capture import Capture
from qsabench.capture.record import NO_ATTENTION, record
from qsabench.models.calls import (
    ModuleCall,
    ambiguous,
    arrays_in,
    find_modules,
    floats_in,
    map_arrays,
    modules_of,
    watching,
)
from qsabench.models.layouts import relative_error

# A row alone may go through other kernels than its batch, which round otherwise.
_SAME = 0.05


class _BlockReached(BaseException):
    """Carries a block's arguments out of the model, whose later blocks need not run."""


def find_block(model: Any, path: str) -> Any:
    """The module at `path`, such as `blocks.3`. Leading parts may be left out where only one module fits."""
    found = find_modules(model, path, "--block")
    if len(found) > 1:
        raise ambiguous(path, found, "--block")
    return next(iter(found.values()))


def record_inside(
    model: Any, block: Any, run: Callable[[], object], call: int = 0, row: int | None = None
) -> Capture:
    """Let `run` call `model` as far as that `call` of `block`, which may be the model, and record it.

    With a `row`, the block gets only that one of its batch.
    """
    args, kwargs = arguments_of(block, model, run, call)
    if row is not None:
        args, kwargs = _one_row(block, args, kwargs, row)
    capture = record(block, *args, **kwargs)
    if "q" not in capture and not capture.recipe.gaps:
        capture.note(NO_ATTENTION)
    return capture


def _one_row(block: Any, args: Any, kwargs: Any, row: int) -> Any:
    """The arguments for one `row` of the batch, which is the first axis of the largest of them."""
    largest = max(floats_in((args, kwargs)) or arrays_in((args, kwargs)), key=lambda x: x.size, default=None)
    if row >= (batch := largest.shape[0] if largest is not None and largest.ndim > 1 else 1):
        raise InputError(f"--row {row}: the block's batch has the rows 0 to {batch - 1}.")

    def cut(array: Any) -> Any:
        return array[row : row + 1] if array.shape[:1] == (batch,) else array

    own_args, own_kwargs = map_arrays(cut, (args, kwargs))
    whole, alone = map(cut, floats_in(block(*args, **kwargs))), floats_in(block(*own_args, **own_kwargs))
    if any(a.shape != b.shape or relative_error(a, b) > _SAME for a, b in zip(whole, alone, strict=True)):
        raise InputError(f"--row {row}: the block gives other outputs for that row alone than in its batch.")
    return own_args, own_kwargs


def arguments_of(block: Any, model: Any, run: Callable[[], object], number: int = 0) -> tuple[Any, Any]:
    """The arguments of the call of `block`, a module of `model`, that `run` makes after `number` others."""
    ran, count = set(), 0

    def around(call: ModuleCall) -> Any:
        nonlocal count
        count += call.module is block
        if count > number:
            raise _BlockReached(call.args, call.kwargs)
        ran.add(call.path)
        return call.proceed()

    try:
        with watching(model, around), uncompiled():
            run()
    except _BlockReached as reached:
        return reached.args[0], reached.args[1]
    modules = modules_of(model)
    name = next((path for path, module in modules.items() if module is block), "the model")
    if count:
        raise InputError(f"--call {number}: {name} has the calls 0 to {count - 1} on these inputs.")
    called = [path for path in modules if path in ran]
    choices = ", ".join(called[:24] if len(called) <= 24 else [*called[:24], "..."])
    advice = f"Name one that it calls: {choices}." if called else "It calls no module of its own."
    raise InputError(f"The model never called {name} on these inputs. {advice}")
