"""Telling arrays whose memory is a user's file. The guards must not write there: a crash would spoil it."""

import mmap
import re
from pathlib import Path
from typing import Any

import numpy as np

_MAPS = Path("/proc/self/maps")
_SHARED = re.compile(r"^(\w+)-(\w+) r([w-]).s \S+ \S+ \S+ +(.*)$", re.MULTILINE)


def is_view_of_file(array: Any) -> bool:
    """For a NumPy array, which names the owner of its memory."""
    if isinstance(array, np.memmap) and array.mode == "c":
        return False
    owner = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
    return isinstance(array, mmap.mmap) if owner is None else is_view_of_file(owner)


def may_lie_in_file(address: int) -> bool:
    """For an array that borrows its memory. Only Linux can rule a file out. Shared memory is no file."""
    if not _MAPS.exists():
        return True
    mappings = _SHARED.findall(_MAPS.read_text(errors="surrogateescape"))
    return any(
        int(start, 16) <= address < int(end, 16) and (writable != "w" or Path(path).is_file())
        for start, end, writable, path in mappings
    )
