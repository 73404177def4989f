"""Recording one block inside a larger model, with the arguments that the model gives it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

from qsabench.base.errors import InputError, unknown
from qsabench.capture.capture import Capture
from qsabench.capture.record import NO_ATTENTION, record
from qsabench.capture.trace import uncompiled


class _BlockReached(BaseException):
    """Carries a block's arguments out of the model, whose later blocks need not run."""


def find_block(model: Any, path: str) -> Any:
    """The module at `path`, such as `blocks.3`. Leading parts may be left out where only one module fits."""
    modules = _modules(model)
    if path in modules:
        return modules[path]
    fitting = [each for each in modules if each.endswith(f".{path}")]
    if len(fitting) > 1:
        raise unknown("full path", path, fitting, "--block")
    if not fitting:
        raise unknown("module", path, modules, "--block")
    return modules[fitting[0]]


def record_inside(model: Any, inputs: Sequence[Any], block: Any) -> Capture:
    """Run `model(*inputs)` as far as the first call of `block`, which may be the model, and record that."""
    args, kwargs = (inputs, {}) if block is model else _arguments_of(block, model, inputs)
    capture = record(block, *args, **kwargs)
    if "q" not in capture and not capture.recipe.gaps:
        capture.note(NO_ATTENTION)
    return capture


def _modules(model: Any) -> dict[str, Any]:
    """By path, the outermost first, as those are the likeliest blocks."""

    def order(path: str) -> tuple[int, list[str]]:
        return path.count("."), [part.zfill(9) if part.isdigit() else part for part in path.split(".")]

    found = {path: module for path, module in model.named_modules() if path}
    return {path: found[path] for path in sorted(found, key=order)}


def _arguments_of(block: Any, model: Any, inputs: Sequence[Any]) -> tuple[Any, Any]:
    modules, ran = _modules(model), set()

    def intercepted(original: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self is block:
                raise _BlockReached(args, kwargs)
            ran.add(id(self))
            return original(self, *args, **kwargs)

        return call

    try:
        with ExitStack() as stack, uncompiled():
            for kind in {type(module) for module in (block, *modules.values()) if callable(module)}:
                stack.enter_context(mock.patch.object(kind, "__call__", intercepted(kind.__call__)))
            model(*inputs)
    except _BlockReached as reached:
        return reached.args[0], reached.args[1]
    name = next((path for path, module in modules.items() if module is block), "that block")
    called = [path for path, module in modules.items() if id(module) in ran]
    choices = ", ".join(called[:24]) + ", ..." * (len(called) > 24)
    advice = f"Give --block one that it calls: {choices}." if called else "Leave out --block."
    raise InputError(f"The model never called {name} on these inputs. {advice}")
