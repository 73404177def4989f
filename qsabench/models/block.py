"""Recording one block inside a larger model, with the arguments that the model gives it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from qsabench.arrays.mlx_compile import uncompiled
from qsabench.base.errors import InputError
from qsabench.capture.capture import Capture
from qsabench.capture.record import NO_ATTENTION, record
from qsabench.models.calls import ModuleCall, ambiguous, find_modules, modules_of, watching


class _BlockReached(BaseException):
    """Carries a block's arguments out of the model, whose later blocks need not run."""


def find_block(model: Any, path: str) -> Any:
    """The module at `path`, such as `blocks.3`. Leading parts may be left out where only one module fits."""
    found = find_modules(model, path, "--block")
    if len(found) > 1:
        raise ambiguous(path, found, "--block")
    return next(iter(found.values()))


def record_inside(model: Any, inputs: Sequence[Any], block: Any) -> Capture:
    """Run `model(*inputs)` as far as the first call of `block`, which may be the model, and record that."""
    args, kwargs = (inputs, {}) if block is model else arguments_of(block, model, partial(model, *inputs))
    capture = record(block, *args, **kwargs)
    if "q" not in capture and not capture.recipe.gaps:
        capture.note(NO_ATTENTION)
    return capture


def arguments_of(block: Any, model: Any, run: Callable[[], object]) -> tuple[Any, Any]:
    """Those of the first call of `block`, a module of `model`, that `run` makes."""
    ran = set()

    def around(call: ModuleCall) -> Any:
        if call.module is block:
            raise _BlockReached(call.args, call.kwargs)
        ran.add(call.path)
        return call.proceed()

    try:
        with watching(model, around), uncompiled():
            run()
    except _BlockReached as reached:
        return reached.args[0], reached.args[1]
    modules = modules_of(model)
    name = next((path for path, module in modules.items() if module is block), "that block")
    called = [path for path in modules if path in ran]
    choices = ", ".join(called[:24]) + ", ..." * (len(called) > 24)
    advice = f"Name one that it calls: {choices}." if called else "It calls no module of its own."
    raise InputError(f"The model never called {name} on these inputs. {advice}")
