"""Making sure that output which a kernel never writes cannot look right."""

from collections.abc import Iterable
from typing import Any

from qsabench.arrays import by_library, finish

_COPIES = 3
_LARGE_BYTES = 2**28


def poison_free_buffers(like: Iterable[Any]) -> None:
    """Fill the buffers that the allocators will hand out next for arrays `like` these.

    A freed buffer often holds the control's correct answer, which a candidate that skips a tile would
    inherit.
    """
    for library, arrays in by_library(like).items():
        library.release_cache()
        copies = [array for array in arrays for _ in range(1 if array.nbytes > _LARGE_BYTES else _COPIES)]
        finish([library.poisoned_like(array) for array in copies])
