"""The whole numbers among a case's parameters, and the other values to try for them."""

from collections.abc import Mapping
from typing import Any

from qsabench.result.ids import label

# Each whole number by its name. Those in a list, such as a shape, have names like `shape[0]`.
Sizes = dict[str, int]

# One past the usual limits of a tile, a warp, a thread group, shared memory and a 16-bit index.
LARGER = (17, 65, 257, 1025, 4097, 16385, 65537)


def sizes_in(params: Mapping[str, Any]) -> Sizes:
    """The sizes among `params`, as a result holds them. A negative number is an axis or a marker."""
    found = {}
    for key, value in params.items():
        is_list = isinstance(value, list)
        for place, item in enumerate(value if is_list else [value]):
            if type(item) is int and item >= 0:
                found[f"{key}[{place}]" if is_list else key] = item
    return found


def changed(params: Mapping[str, Any], sizes: Sizes) -> dict[str, Any]:
    """Those of `params` that `sizes` gives another value."""
    found = {}
    for key, value in params.items():
        new = sizes.get(key, value)
        if isinstance(value, list):
            new = [sizes.get(f"{key}[{place}]", item) for place, item in enumerate(value)]
        if new != value:
            found[key] = new
    return found


def in_words(params: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={label(value)}" for key, value in params.items())


def nearby(size: int) -> list[int]:
    """Values up to about twice `size`, the most telling first.

    No tile divides an odd value. The multiples are for sizes that must divide each other, or that a kernel
    takes only in whole groups.
    """
    ragged = (2 * size // 3) | 1
    values = [ragged, 1, size + 1, size - 1, size // 2, 2 * size, 3 * size // 2, 2, 3]
    return [value for value in dict.fromkeys(values) if value > 0 and value != size]


def smaller(size: int) -> list[int]:
    """The values to shrink `size` to, from the least: each power of two, and one more."""
    values = {2**power + extra for power in range(size.bit_length()) for extra in (0, 1)}
    return sorted(value for value in values if value < size)
