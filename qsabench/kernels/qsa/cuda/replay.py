"""Launching from a traced graph, with the position as an input.

For every direct launch MLX copies and hashes the kernel's machine code, which takes longer than a decoding
step's kernels do. `mx.compile` pays for that once. It also fixes the scalars, so the position is read from
the GPU's memory.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mlx.core as mx

_PAGE = 256
_PAGES_KEPT = 64


def replayed(launches: Callable[..., Any]) -> Callable[..., Any]:
    """`launches(position, *rest)`, as a function that takes a Python int for that int32 array."""
    graph = mx.compile(launches)
    return lambda pos, *rest: graph(_page(pos // _PAGE)[pos % _PAGE], *rest)


@lru_cache(maxsize=_PAGES_KEPT)
def on_device(number: float) -> mx.array:
    """A float32 for a kernel to read, repeated so that it does not lie in host memory."""
    repeated = mx.full((4,), number, mx.float32)
    mx.async_eval(repeated)  # type: ignore[no-untyped-call, unused-ignore]
    return repeated


@lru_cache(maxsize=_PAGES_KEPT)
def _page(number: int) -> list[mx.array]:
    """A page of positions, as views of one array. Arrays of one number would lie in slower, host memory."""
    positions = mx.split(mx.arange(number * _PAGE, (number + 1) * _PAGE, dtype=mx.int32), _PAGE)
    # Otherwise a caller's own `mx.compile` would make them anew in every call.
    mx.async_eval(positions)  # type: ignore[no-untyped-call, unused-ignore]
    return list(positions)
