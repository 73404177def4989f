"""Writing a capture."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.arrays import Array, dtype_name, is_array, to_mlx
from qsabench.base.destination import Destination, FileKind
from qsabench.base.errors import InputError
from qsabench.capture import layout
from qsabench.capture.capture import Capture
from qsabench.capture.recipe import FORMAT, Recipe
from qsabench.capture.stored import LazyTensor, read_contents

_SAVABLE_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|b?float(16|32|64)|float8_\w+|complex64")
# A model's weights are safetensors too, so only qsabench's own mark tells a capture.
CAPTURE = FileKind("a capture by qsabench", lambda path: read_contents(path).metadata.get("format") == FORMAT)


def save_capture(
    path: str | os.PathLike[str], tensors: Capture | Mapping[str, Array], /, **settings: Any
) -> None:
    """Save a capture, or MLX, NumPy or torch arrays by name, as one safetensors file.

    `settings` are fields of the recipe, such as `causal=True` or `rope_base=10000`. An existing file is
    replaced only if it is empty or a capture that qsabench saved.
    """
    if isinstance(tensors, Capture):
        capture = tensors.changed(**settings) if settings else tensors
    else:
        for name, array in tensors.items():
            if not isinstance(name, str) or name == "__metadata__":
                raise InputError(f"{name!r} cannot be a tensor's name. Use a string, such as 'q'.")
            if not is_array(array):
                raise InputError(f"{name!r} is of type {type(array).__name__}, and should be an array.")
            if not _SAVABLE_DTYPES.fullmatch(dtype := dtype_name(array)):
                raise InputError(f"{name!r} has the dtype {dtype}. Convert it to float32 or an integer.")
        recipe = Recipe().changed(settings)
        stored = {name: LazyTensor.of(to_mlx(array)) for name, array in tensors.items()}
        capture = Capture(os.fspath(path), layout.renamed(stored, {}, os.fspath(path)), recipe)
    arrays = {name: capture[name] for name in capture}
    write_capture(Destination(Path(path), CAPTURE, flag="path").check(), arrays, capture.recipe)


def write_capture(destination: Destination, arrays: dict[str, mx.array], recipe: Recipe) -> int:
    """Write tensors that are in the standard form already, and give the file's size."""
    # These settings have been applied to the arrays, so loading must not apply them again.
    recipe = recipe.changed({"layout": None, "tokens": None, "dtype": None})
    with destination.drafting() as draft, draft.open("wb") as file:
        mx.save_safetensors(file, arrays, recipe.to_metadata())
        return file.tell()
