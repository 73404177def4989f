"""Comparing top-k ids by what they pick, since ties and order are each kernel's own choice."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qsabench.arrays import Array, dtype_name, to_numpy
from qsabench.arrays.chunks import HOST, library_for


def picked_scores(scores: Array, ids: Array, *, padding: int | None = None) -> dict[str, Any]:
    """What to compare of `ids` [..., k] that select along the last axis of `scores` [..., n], for a `view`.

    That is whether each row's ids are in range and distinct, and the scores that they pick, sorted.
    An id that equals `padding` picks nothing, and may repeat.
    """
    if "int" not in dtype_name(ids):
        raise TypeError(f"ids should be integers, but are {dtype_name(ids)}.")
    if ids.ndim == scores.ndim - 1:
        ids = ids[..., None]
    if ids.ndim != scores.ndim or tuple(ids.shape[:-1]) != tuple(scores.shape[:-1]):
        raise ValueError(f"ids of shape {list(ids.shape)} do not fit scores of shape {list(scores.shape)}.")
    chosen = np.sort(to_numpy(ids), axis=-1)
    real = chosen != padding
    outside = real & ((chosen < 0) | (chosen >= scores.shape[-1]))
    repeated = real[..., 1:] & (chosen[..., 1:] == chosen[..., :-1])
    faults = [_fault("out of range", outside), _fault("repeated", repeated)]

    library, usable = library_for([scores]), real & ~outside
    places = np.where(usable, chosen, 0).astype(np.int64)
    picked = to_numpy(library.take(to_numpy(scores) if library is HOST else scores, places))
    # Picking rounds nothing, so 16-bit scores get the limits of float32.
    picked = picked.astype(np.result_type(picked, np.float32))
    return {
        "ids": " and ".join(filter(None, faults)) or "in range and distinct",
        "scores": np.sort(np.where(usable, picked, -np.inf), axis=-1),
    }


def _fault(what: str, where: NDArray[np.bool_]) -> str | None:
    if not where.any():
        return None
    row = np.argwhere(where)[0, :-1].tolist()
    return f"{int(where.sum()):,} {what}" + (f", first in row {row}" if row else "")
