"""The error of each row of a layer's output, on a scale that a large residual stream does not drown."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

# This many elements are widened to float32 at a time.
_PIECE = 2**24
_TINY = 1e-30

Rows = NDArray[np.float32]
Flags = NDArray[np.bool_]


def row_sizes(output: mx.array, given: Sequence[mx.array]) -> Rows:
    """The rms of what the layer adds to each row of its input, or of the row itself if that is less."""
    streams = [_pieces(each) for each in given if each.shape == output.shape]
    found = []
    for at, piece in enumerate(_pieces(output)):
        values = _finite(piece)
        sizes = [_rms(values), *(_rms(values - _finite(each[at])) for each in streams)]
        found.append(np.array(mx.stack(sizes).min(axis=0)))
    return np.concatenate(found)


def row_errors(expected: mx.array, found: mx.array, sizes: Rows, are_logits: bool = False) -> Rows:
    """The rms of each element's error, as a share of that element plus its row's size.

    Rounding moves the residual stream in proportion to each element, so small elements still show what
    the layer added. Logits may be shifted as a whole.
    """
    errors, start = [], 0
    for ours, theirs in zip(_pieces(expected), _pieces(found), strict=True):
        size = mx.array(sizes[start : (start := start + len(ours))])[:, None]
        values = _finite(ours)
        difference = mx.where(mx.isfinite(ours), theirs.astype(mx.float32) - values, 0)
        if are_logits:
            difference -= difference.mean(axis=-1, keepdims=True)
        errors.append(np.array(_rms(difference / (mx.abs(values) + size + _TINY))))
    rows: Rows = np.concatenate(errors)
    return np.where(np.isnan(rows), np.float32(math.inf), rows)


def rms(rows: Rows) -> float:
    return float(np.sqrt(np.mean(np.square(rows, dtype=np.float64))))


def over_rows(flags: Flags, array: mx.array) -> mx.array:
    """One flag for each row of `array`, in a shape that broadcasts over it."""
    return mx.array(flags.tolist()).reshape((*array.shape[:-1], 1) if array.ndim else ())


def any_by_row(flags: Sequence[Flags], shape: Sequence[int]) -> Flags:
    return np.asarray(np.any([_by_row(each, shape) for each in (np.array(False), *flags)], axis=0))


def _by_row(flags: Flags, shape: Sequence[int]) -> Flags:
    """`flags` of a layer's tokens, for each row of an output of this `shape`.

    Either may have more axes than the other. Where they cannot be lined up, one flag marks all rows.
    """
    rows, flags = tuple(size for size in shape[:-1] if size != 1), flags.squeeze()
    count = math.prod(rows)
    if flags.size == count or any(math.prod(flags.shape[:at]) == count for at in range(flags.ndim)):
        return np.asarray(flags.reshape(count, -1).any(axis=1))
    for at in range(len(rows)):
        if rows[at : at + flags.ndim] == flags.shape:
            trailing = (1,) * (len(rows) - at - flags.ndim)
            return np.broadcast_to(flags.reshape(flags.shape + trailing), rows).reshape(-1)
    return np.full(count, flags.any())


def _pieces(array: mx.array) -> list[mx.array]:
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1)
    step = max(1, _PIECE // rows.shape[1])
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _finite(piece: mx.array) -> mx.array:
    return mx.where(mx.isfinite(piece), piece, 0).astype(mx.float32)


def _rms(rows: mx.array) -> mx.array:
    return mx.sqrt(mx.square(rows).mean(axis=-1))
