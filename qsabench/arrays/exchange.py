"""Passing outputs to another process through files, bit for bit and without pickles."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qsabench.arrays import dtype_name, is_array, to_numpy


class Constant(str):
    """Stands for a constant that another process returned, and compares by its text."""

    def __repr__(self) -> str:
        return str(self)


def save_leaves(leaves: Mapping[str, Any], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, str | None] = {}
    for number, (path, leaf) in enumerate(leaves.items()):
        index[path] = dtype_name(leaf) if is_array(leaf) else None
        np.save(folder / f"{number}.npy", to_numpy(leaf) if is_array(leaf) else np.array(repr(leaf)))
    (folder / "index.json").write_text(json.dumps(index), encoding="utf-8")


def load_leaves(folder: Path) -> dict[str, Any]:
    """The arrays are mapped, not read, so that comparing them takes little memory."""
    leaves: dict[str, Any] = {}
    for number, (path, dtype) in enumerate(json.loads((folder / "index.json").read_bytes()).items()):
        array = np.load(folder / f"{number}.npy", mmap_mode="r")
        # The values may have been widened, so they carry the name of the dtype that they had.
        named = np.dtype(array.dtype, metadata={"widened": dtype})
        leaves[path] = array.view(named) if dtype else Constant(array.item())
    return leaves
