"""Writing a capture."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.base.arrays import Array, is_array, to_mlx
from qsabench.base.errors import InputError
from qsabench.base.files import replacing
from qsabench.capture.capture import Capture
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import Stored


def save_capture(
    path: str | os.PathLike[str], tensors: Capture | Mapping[str, Array], /, **settings: Any
) -> None:
    """Save a capture, or MLX, NumPy or torch arrays by name, as one safetensors file.

    `settings` are fields of the recipe, such as `causal=True` or `rope_base=10000`.
    """
    if isinstance(tensors, Capture):
        capture, recipe = tensors, tensors.recipe.changed(settings)
    else:
        for name, array in tensors.items():
            if not is_array(array):
                raise InputError(f"{name!r} is of type {type(array).__name__}, and should be an array.")
        recipe = Recipe().changed(settings)
        stored = {name: Stored.of(to_mlx(array)) for name, array in tensors.items()}
        capture = Capture(os.fspath(path), stored, recipe)
    arrays = {name: capture[name] for name in capture}
    # The tensors are saved as these three made them, so they must not apply again.
    recipe = recipe.changed({"layout": None, "tokens": None, "dtype": None})
    with replacing(Path(path)) as scratch, scratch.open("wb") as file:
        mx.save_safetensors(file, arrays, recipe.to_metadata())
