"""Short digests of arrays, computed where they live."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from qsabench.arrays import Array, dtype_name, is_array, is_dtype
from qsabench.arrays.chunks import HOST, library_for, pieces
from qsabench.arrays.library import Arithmetic
from qsabench.arrays.walk import CONSTANTS, Leaves, leaves

# Odd multipliers with well-spread bits.
_SPREAD, _MIX = 0x3C6EF35F, 0x2C1B3C6D


class TypeName(str):
    """Stands for an object whose value is not looked at."""


def fingerprint(value: Any) -> str:
    """A digest that is equal on every back end and in every release, for storing.

    It changes with any bit, shape, dtype or place of the arrays and constants in `value`. It tells honest
    changes apart and is not cryptographic.
    """
    return digest_of((place.path, summary(leaf)) for place, leaf in leaves(value))


def leaves_fingerprint(found: Leaves) -> str:
    """The fingerprint of a run's leaves, of which one at a time is read."""
    return digest_of((f".{place}", summary(found[place])) for place in found)


def summary(leaf: Any) -> object:
    """What a fingerprint sees of a leaf."""
    if isinstance(leaf, np.ndarray) and not _holds_numbers(leaf):
        return leaf.tolist() if leaf.dtype.kind != "O" else leaf.shape
    if is_array(leaf):
        return tuple(leaf.shape), dtype_name(leaf), checksum(leaf, library_for([leaf]))
    return leaf if isinstance(leaf, CONSTANTS) or is_dtype(leaf) else TypeName(type(leaf).__name__)


def quick_summary(leaf: Any) -> object:
    """Like `summary`, but quicker on the host, and so not the same on every back end."""
    if not is_array(leaf) or not _holds_numbers(leaf) or library_for([leaf]) is not HOST:
        return summary(leaf) if is_array(leaf) else repr(leaf)
    digest = xxhash.xxh3_64()
    for _, (piece,) in pieces([leaf]):
        digest.update(piece.data)
    return tuple(leaf.shape), dtype_name(leaf), digest.intdigest()


def digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256("".join(map(repr, parts)).encode()).hexdigest()[:16]


def checksum(array: Array, library: Arithmetic) -> int:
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


def _holds_numbers(array: Array) -> bool:
    return dtype_name(array).startswith(("bool", "int", "uint", "float", "bfloat", "complex"))
