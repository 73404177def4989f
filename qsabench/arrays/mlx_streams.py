"""Keeping each function's CUDA graphs to itself while CUPTI traces them.

MLX keeps a stream's graphs by their shape alone, and updates one in place for other kernels. CUPTI crashes on
some such updates, and a kernel in a graph that was made for another takes longer. So while it traces, each
function runs on a stream that has seen no other work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import mlx.core as mx

# A stream holds a thread and this much of the GPU's memory, which only the end of the process frees.
_STREAM_BYTES, _SHARE_OF_MEMORY = 1.2 * 2**20, 1 / 64
_made: list[mx.Stream] = []

Call = Callable[[int], Any]


class OwnStreams:
    def __init__(self) -> None:
        self._streams: dict[object, mx.Stream] = {}
        self._calls: dict[Call, Call] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Whatever else runs in the block, such as building states, shares one more stream."""
        shared = _new_stream()
        try:
            with mx.stream(shared):
                yield
        finally:
            # A stream's thread tidies up after its work, and CUPTI cannot detach while a thread is in CUDA.
            for stream in (shared, *self._streams.values()):
                # The call that broke a stream has raised its own error.
                with suppress(RuntimeError):
                    mx.synchronize(stream)

    def moved(self, owner: object, call: Call) -> Call:
        """`call` on the stream of `owner`. One call always gives one function, by which a clock knows it."""
        if owner not in self._streams:
            self._streams[owner] = _new_stream()
        return self._calls.setdefault(call, partial(_call_on, self._streams[owner], call))


def many_streams_made() -> bool:
    return len(_made) * _STREAM_BYTES > _SHARE_OF_MEMORY * mx.get_memory_limit()


def _call_on(stream: mx.Stream, call: Call, repeats: int) -> Any:
    with mx.stream(stream):
        return call(repeats)


def _new_stream() -> mx.Stream:
    _made.append(mx.new_stream(mx.default_device()))
    return _made[-1]
