"""What torch's backward passes leave on a function's inputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from qsabench.arrays.library import Array, Gradient


class FreshGradients:
    """Calls `fn` as a training loop does after `zero_grad`, and then puts each `.grad` back as it was.

    The first call shows which tensors get a gradient. The others cost nothing later, and keep their `.grad`
    for a function that only reads it.
    """

    def __init__(self, fn: Callable[..., Any], tensors: Sequence[Array]) -> None:
        self._fn, self._unseen = fn, tensors
        self._reached: dict[Array, Array | None] = {}

    def __call__(self, *arguments: Any) -> Any:
        hooks = [each.register_hook(partial(self._reach, each, each.grad)) for each in self._unseen]
        self._unseen = ()
        for tensor in self._reached:
            tensor.grad = None
        try:
            return self._fn(*arguments)
        finally:
            for hook in hooks:
                hook.remove()
            for tensor, before in self._reached.items():
                tensor.grad = before

    def _reach(self, tensor: Array, before: Array | None, _: Array) -> None:
        if tensor not in self._reached:
            self._reached[tensor], tensor.grad = before, None


@contextmanager
def watching(tensors: Sequence[Array]) -> Iterator[dict[int, Gradient]]:
    """A block that adds up the gradients which reach each of `tensors`, by its id."""
    found: dict[int, Gradient] = {}

    def add(key: int, gradient: Array | None) -> None:
        if gradient is not None:
            total = gradient.detach().clone() if key not in found else found[key].values + gradient.detach()
            found[key] = Gradient(total, is_left=False)

    def leave(tensor: Array) -> None:
        if id(tensor) in found:
            found[id(tensor)] = found[id(tensor)]._replace(is_left=True)

    with ExitStack() as hooks:
        for tensor in tensors:
            hooks.enter_context(tensor.register_hook(partial(add, id(tensor))))
            hooks.enter_context(tensor.register_post_accumulate_grad_hook(leave))
        yield found
