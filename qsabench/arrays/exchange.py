"""Passing outputs to another process through files, bit for bit and without pickles."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, drop_metadata, dtype_to_descr

from qsabench.arrays import dtype_name, is_array, to_numpy

_ALIGNMENT = 64


class Constant(str):
    """Stands for a constant that another process returned, and compares by its text."""

    def __repr__(self) -> str:
        return str(self)


def save_leaves(leaves: Mapping[str, Any], folder: Path) -> None:
    """All of the arrays go into one file, since each mapped file holds a descriptor and a Mac allows 256."""
    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, object] = {}
    with (folder / "arrays").open("wb") as file:
        for path, leaf in leaves.items():
            if is_array(leaf):
                values = to_numpy(leaf)
                plain = drop_metadata(values.dtype)
                index[path] = [dtype_name(leaf), dtype_to_descr(plain), values.shape, file.tell()]
                np.ascontiguousarray(values).tofile(file)
            else:
                index[path] = repr(leaf)
            file.write(bytes(_ALIGNMENT - file.tell() % _ALIGNMENT))
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")


def load_leaves(folder: Path) -> dict[str, Any]:
    """The saved leaves. The arrays are mapped, not read, so that comparing them takes little memory."""
    mapped = np.memmap(folder / "arrays", mode="r")
    leaves: dict[str, Any] = {}
    for path, entry in json.loads((folder / "index.json").read_bytes()).items():
        if isinstance(entry, str):
            leaves[path] = Constant(entry)
            continue
        name, stored, shape, offset = entry
        # The values may have been widened, so they carry the name of the dtype that they had.
        dtype = np.dtype(descr_to_dtype(stored), metadata={"widened": name})
        leaves[path] = np.ndarray(shape, dtype, mapped, offset)
    return leaves
