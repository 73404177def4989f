"""Leaves that are kept in a file, bit for bit: to bound memory, or to pass them to another process."""

import json
import math
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from qsabench.arrays import is_array, library_of, on_gpu
from qsabench.arrays.fingerprint import digest_of, quick_summary
from qsabench.arrays.walk import Leaves, Place, Role

# The outputs of a run's later steps stay in memory up to this many bytes. A GPU's count less, since they are
# far slower to compare on the host.
_ROOM_BYTES, _GPU_SHARE = 2**24, 1 / 16


class Constant(str):
    """Stands for a constant that another process returned, and compares by its text."""

    def __repr__(self) -> str:
        return str(self)


class _Stored(NamedTuple):
    dtype: str
    shape: list[int]
    offset: int


class StoredLeaves(Mapping[Place, Any]):
    """Each array that is in the file is read anew whenever it is asked for."""

    def __init__(self, file: IO[bytes] | None = None, entries: dict[Place, Any] | None = None) -> None:
        self._file, self._entries, self._room = file, entries or {}, float(_ROOM_BYTES)
        self._summaries: dict[Place, object] = {}
        self.held_bytes = 0

    @property
    def bits(self) -> str:
        """A digest of all the leaves, which is quick and is not stored."""
        return digest_of((at, self._summaries.get(at) or quick_summary(self[at])) for at in self)

    def add(self, place: Place, leaf: Any) -> None:
        """Keep `leaf`: in memory if it is of the first step, or while there is room."""
        self._summaries[place] = quick_summary(leaf)
        if is_array(leaf) and place.step > 1:
            self._room -= leaf.nbytes * (_GPU_SHARE if on_gpu([leaf]) else 1)
            if self._room < 0:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this
                leaf = _appended(leaf, self._file)
        self._entries[place] = leaf
        self.held_bytes += leaf.nbytes if is_array(leaf) else 0

    def __getitem__(self, place: Place) -> Any:
        if not isinstance(entry := self._entries[place], _Stored):
            return entry
        assert self._file
        self._file.seek(entry.offset)
        return np.fromfile(self._file, entry.dtype, math.prod(entry.shape)).reshape(entry.shape)

    def __contains__(self, place: object) -> bool:
        return place in self._entries

    def __iter__(self) -> Iterator[Place]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __del__(self) -> None:
        if self._file:
            self._file.close()


def save_leaves(leaves: Leaves, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "arrays").open("wb") as file:
        index = [
            [
                at.role.value,
                at.path,
                at.step,
                at.is_gradient,
                _appended(leaf, file) if is_array(leaf) else repr(leaf),
            ]
            for at, leaf in leaves.items()
        ]
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")


def load_leaves(folder: Path) -> StoredLeaves:
    entries = {
        Place(Role(role), *place): Constant(entry) if isinstance(entry, str) else _Stored(*entry)
        for role, *place, entry in json.loads((folder / "index.json").read_bytes())
    }
    return StoredLeaves((folder / "arrays").open("rb"), entries)


def _appended(array: Any, file: IO[bytes]) -> _Stored:
    values = library_of(array).read(array)
    name = values.dtype.str if values.dtype.kind in "SU" else values.dtype.name
    stored = _Stored(name, list(values.shape), file.seek(0, os.SEEK_END))
    file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return stored
