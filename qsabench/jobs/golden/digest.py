"""SHA-256 of an array: its elements in row-major order, little-endian."""

import hashlib

import numpy as np

from qsabench.arrays import Array
from qsabench.arrays.chunks import pieces


def exact_digest(array: Array, dtype: str | None = None) -> str:
    """Without a `dtype` to convert to, floats of under 32 bits widen exactly to float32, and others stay."""
    digest = hashlib.sha256()
    for _, (piece,) in pieces([array]):
        digest.update(np.ascontiguousarray(piece, dtype or piece.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
