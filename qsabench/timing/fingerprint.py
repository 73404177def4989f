"""A short digest of nested arrays, computed where they live and equal on every back end."""

import hashlib
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays import Array, dtype_name, is_array, is_torch
from qsabench.timing.chunks import cast, library_for, pieces
from qsabench.timing.tree import CONSTANTS, leaves

# Odd multipliers with well-spread bits.
_SPREAD, _MIX = 0x3C6EF35F, 0x2C1B3C6D
_WORD = 2**32 - 1


def fingerprint(value: Any) -> str:
    """Changes with any bit, shape, dtype or place of the arrays and constants in `value`.

    It tells honest changes apart and is not cryptographic. Other objects count by their type alone.
    """
    digest = hashlib.sha256()
    for path, leaf in leaves(value):
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biufc" and dtype_name(leaf) != "bfloat16":
            summary: object = leaf.tolist() if leaf.dtype.kind != "O" else leaf.shape
        elif is_array(leaf):
            summary = (tuple(leaf.shape), dtype_name(leaf), checksum(leaf, library_for([leaf])))
        else:
            summary = leaf if isinstance(leaf, (*CONSTANTS, mx.Dtype, np.dtype)) else type(leaf).__name__
        digest.update(repr((path, summary)).encode())
    return digest.hexdigest()[:16]


def checksum(array: Array, xp: Any) -> int:
    """The sum, modulo 2**32, of each word mixed with its position."""
    total = position = 0
    for _, (piece,) in pieces([array], xp):
        # torch has no unsigned arithmetic, so it computes in 64 bits and cuts each product down.
        if is_torch(piece):
            words = cast(piece.view(xp.int32), xp.int64) & _WORD
            places = xp.arange(len(words), device=piece.device) + position % 2**32
        else:
            words = piece.view(xp.uint32) if piece.itemsize >= 4 else piece.astype(xp.uint32)
            places = xp.arange(len(words), dtype=xp.uint32) + xp.array(position % 2**32, dtype=xp.uint32)
        mixed = _times(places, _SPREAD) ^ words
        # A plain sum would miss changes that cancel, such as two flipped signs.
        for shift in (16, 13):
            mixed = _times(mixed ^ mixed >> shift, _MIX)
        total += int(mixed.sum())
        position += len(words)
    return total % 2**32


def _times(words: Any, factor: int) -> Any:
    return words * factor & _WORD if is_torch(words) else words * factor
