"""Arrays and records that are kept on disk. All of a large model's activations would not fit in memory."""

import os
import pickle
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

import mlx.core as mx
import numpy as np

from qsabench.arrays import dtype_name

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Shelved:
    """An array's place in a file."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def load(self) -> mx.array:
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            values = np.load(stream)
        if self.dtype == "bfloat16":
            return mx.array(values).view(mx.bfloat16)
        return mx.array(values)


def shelve(array: mx.array, folder: Path) -> Shelved:
    values = np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
    with (file := folder / "arrays").open("ab") as stream:
        offset = stream.tell()
        np.save(stream, values)
    return Shelved(file, offset, tuple(array.shape), dtype_name(array))


def kept(folder: Path, make: Callable[[Path], Kept]) -> Kept:
    """What `make(folder)` gives. It is made once, and read from `folder` by any later process."""
    if not (folder / "record").exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "unfinished").write_bytes(pickle.dumps(make(folder)))
        (folder / "unfinished").rename(folder / "record")
    found: Kept = pickle.loads((folder / "record").read_bytes())
    return found


@cache
def _own_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="qsabench-")


def scratch() -> Path:
    """A private folder that a job's successive workers share. Outside a worker, it is new each time."""
    return Path(os.environ.get("QSABENCH_SCRATCH") or tempfile.mkdtemp(dir=_own_folder().name))
