"""A short digest of nested arrays, computed where they live and equal on every back end."""

import hashlib
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.base.arrays import Array, dtype_name, is_array
from qsabench.timing.chunks import pieces, stays_on_device
from qsabench.timing.tree import CONSTANTS, leaves

# Odd multipliers with well-spread bits.
_SPREAD, _MIX = 0x3C6EF35F, 0x2C1B3C6D


def fingerprint(value: Any) -> str:
    """Changes with any bit, shape, dtype or place of the arrays and constants in `value`.

    It tells honest changes apart and is not cryptographic. Other objects count by their type alone.
    """
    digest = hashlib.sha256()
    for path, leaf in leaves(value):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biufc" and dtype_name(leaf) != "bfloat16":
            summary: object = leaf.tolist() if leaf.dtype.kind != "O" else leaf.shape
        elif is_array(leaf):
            summary = (tuple(leaf.shape), dtype_name(leaf), _checksum(leaf))
        else:
            summary = leaf if isinstance(leaf, (*CONSTANTS, mx.Dtype, np.dtype)) else type(leaf).__name__
        digest.update(repr((path, summary)).encode())
    return digest.hexdigest()[:16]


def _checksum(array: Array) -> int:
    on_device = stays_on_device([array])
    xp: Any = mx if on_device else np
    total = position = 0
    for _, (piece,) in pieces([array], on_device):
        words = piece.view(xp.uint32) if piece.itemsize >= 4 else piece.astype(xp.uint32)
        mixed = (xp.arange(words.size, dtype=xp.uint32) + _word(position, xp)) * _SPREAD ^ words
        # A plain sum would miss changes that cancel, such as two flipped signs.
        for shift in (16, 13):
            mixed = (mixed ^ mixed >> shift) * _MIX
        total += int(mixed.sum())
        position += words.size
    return total % 2**32


def _word(value: int, xp: Any) -> Any:
    return xp.array(value % 2**32, dtype=xp.uint32)
