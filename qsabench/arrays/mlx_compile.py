"""Reading MLX's switch for `mx.compile`, and turning it off for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx


def compiles() -> bool:
    """Whether `mx.compile` is on. MLX does not say, but a compiled function's Python runs only once."""
    calls: list[None] = []
    function = mx.compile(lambda: calls.append(None))
    function(), function()
    return len(calls) == 1


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled functions as plain Python, and leave the switch as it was found."""
    was_on = compiles()
    mx.disable_compile()
    try:
        yield
    finally:
        if was_on:
            mx.enable_compile()
