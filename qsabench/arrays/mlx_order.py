"""Keeping queued calls in order on Metal. This has not run on Apple hardware."""

import io
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import mlx.core as mx

# MLX's operations that can give their input's own buffer, which no kernel of the call has then written.
_VIEW = re.compile(
    "AsStrided|Broadcast|Contiguous|Copy|Depends|ExpandDims|Flatten|Reshape|Slice|Split|Squeeze|StopGradient"
    "|Transpose|Unflatten|View"
)
# A buffer holds all of its temporary arrays until it ends, so its size stays limited. A call that reads more
# than this takes milliseconds, and gains little from an overlap at its start.
_ONE_BUFFER = {"MLX_MAX_OPS_PER_BUFFER": 2**20, "MLX_MAX_MB_PER_BUFFER": 1024}


class InOrder:
    """Submits each call so that Metal runs it after the one before.

    Metal overlaps command buffers unless one reads what another writes, and `mx.depends` only orders their
    submission. So each call goes out in one buffer with a tiny kernel that reads what the last call computed.
    """

    def __init__(self) -> None:
        self._reader: mx.array | None = None
        # Which output to read, by their number. Looking at the graph in every call would slow the host.
        self._places: dict[int, int] = {}

    def __call__(self, arrays: Any) -> None:
        listed = arrays if isinstance(arrays, list) else [arrays]
        outputs = [each for each in listed if isinstance(each, mx.array) and each.size]
        outputs = [each for each in outputs if each.dtype != mx.float64]
        if outputs and len(outputs) not in self._places:
            self._places[len(outputs)] = _last_computed(outputs)
        with _in_one_buffer():
            cast(Any, mx).async_eval(self._reader, arrays)
        self._reader = _reader_of(outputs[self._places[len(outputs)]]) if outputs else None


def waiting_operations(array: mx.array) -> dict[str, str]:
    """The name of each operation that `array` still waits for, by its address. Only MLX's drawing tells."""
    mx.export_to_dot(graph := io.StringIO(), array)
    return dict(re.findall(r'(\d+) \[label ="(\w+)', graph.getvalue()))


def _in_one_buffer() -> AbstractContextManager[object]:
    """MLX encodes the reader last, so it would not hold back the earlier buffers of a long call."""
    # MLX 0.32.4 fixes these limits when it starts.
    return cast(Any, mx).config.scoped_update(**_ONE_BUFFER) if hasattr(mx, "config") else nullcontext()


def _last_computed(outputs: Sequence[mx.array]) -> int:
    for place in reversed(range(len(outputs))):
        if not all(map(_VIEW.fullmatch, waiting_operations(outputs[place]).values())):
            return place
    return len(outputs) - 1


def _reader_of(output: mx.array) -> mx.array:
    # A slice is a view, so the comparison is the only dispatch, whatever the dtype.
    corner = output[(slice(1),) * output.ndim]
    return mx.equal(corner, corner)
