"""A short digest of nested arrays, computed where they live and equal on every back end."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from qsabench.arrays import Array, Library, dtype_name, is_array, is_dtype
from qsabench.arrays.chunks import library_for, pieces
from qsabench.arrays.tree import CONSTANTS, leaves, numbers_in

# Odd multipliers with well-spread bits.
_SPREAD, _MIX = 0x3C6EF35F, 0x2C1B3C6D


class TypeName(str):
    """Stands for an object whose value is not looked at."""


def fingerprint(value: Any) -> str:
    """Changes with any bit, shape, dtype or place of the arrays and constants in `value`.

    It tells honest changes apart and is not cryptographic. Other objects count by their type alone.
    """
    return digest_of(summaries(value))


def summaries(value: Any, sealed: bool = False) -> list[tuple[str, object]]:
    """The path of each leaf of `value`, and what a fingerprint sees of it."""
    found: list[tuple[str, object]] = []
    for path, leaf in leaves(value, sealed=sealed):
        # A named tuple of options may gain a field while the others keep their values.
        if not sealed and hasattr(numbers := numbers_in(leaf), "_fields"):
            found += summaries({f"{path}[{index}]": each for index, each in enumerate(numbers)})
            continue
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "biufc" and dtype_name(leaf) != "bfloat16":
            summary: object = leaf.tolist() if leaf.dtype.kind != "O" else leaf.shape
        elif is_array(leaf):
            summary = (tuple(leaf.shape), dtype_name(leaf), checksum(leaf, library_for([leaf])))
        else:
            summary = leaf if isinstance(leaf, CONSTANTS) or is_dtype(leaf) else TypeName(type(leaf).__name__)
        found.append((path, summary))
    return found


def digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(repr, parts)).encode()).hexdigest()[:16]


def checksum(array: Array, library: Library) -> int:
    """The sum, modulo 2**32, of each word mixed with its position."""
    total = position = 0
    for _, (piece,) in pieces([array], library):
        words, places = library.words(piece, position % 2**32)
        mixed = library.wrapped(places * _SPREAD) ^ words
        # A plain sum would miss changes that cancel, such as two flipped signs.
        for shift in (16, 13):
            mixed = library.wrapped((mixed ^ mixed >> shift) * _MIX)
        total += int(mixed.sum())
        position += len(words)
    return total % 2**32
