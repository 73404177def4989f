"""SHA-256 of an array: its elements in row-major order, little-endian."""

import hashlib

import numpy as np

from qsabench.arrays import Array
from qsabench.arrays.chunks import pieces


def exact_digest(array: Array) -> str:
    """Floats of under 32 bits are widened to float32, which is exact. Other dtypes stay as they are."""
    return _digest(array, None)


def float32_digest(array: Array) -> str:
    """As the reference records have it: converted to float32 whatever the dtype."""
    return _digest(array, "<f4")


def _digest(array: Array, dtype: str | None) -> str:
    digest = hashlib.sha256()
    for _, (piece,) in pieces([array]):
        digest.update(np.ascontiguousarray(piece, dtype or piece.dtype.newbyteorder("<")).data)
    return digest.hexdigest()
