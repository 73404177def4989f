"""Keeping each function's CUDA graphs to itself while CUPTI traces them.

MLX keeps a stream's graphs by their shape alone, and updates one in place for other kernels. CUPTI crashes on
some such updates. So while it traces, each function runs on a stream that has seen no other work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from typing import Any

import mlx.core as mx

# A stream has a thread and is never freed, so after this many the oldest is used again.
MOST_STREAMS = 256
_numbers = count()

Call = Callable[[int], Any]


class OwnStreams:
    def __init__(self) -> None:
        self._streams: dict[object, mx.Stream] = {}
        self._calls: dict[Call, Call] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Whatever else runs in the block, such as building states, shares one more stream."""
        with mx.stream(shared := _next_stream()):
            yield
        # A stream's thread tidies up after its work, and CUPTI cannot detach while a thread is in CUDA.
        for stream in (shared, *self._streams.values()):
            mx.synchronize(stream)

    def moved(self, owner: object, call: Call) -> Call:
        """`call` on the stream of `owner`. One call always gives one function, by which a clock knows it."""
        if owner not in self._streams:
            self._streams[owner] = _next_stream()
        return self._calls.setdefault(call, partial(_call_on, self._streams[owner], call))


def _call_on(stream: mx.Stream, call: Call, repeats: int) -> Any:
    with mx.stream(stream):
        return call(repeats)


def _next_stream() -> mx.Stream:
    return _stream(next(_numbers) % MOST_STREAMS)


@cache
def _stream(_number: int) -> mx.Stream:
    return mx.new_stream(mx.default_device())
