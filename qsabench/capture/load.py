"""Opening a capture by its built-in name or its path."""

import hashlib
import os
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError
from qsabench.base.files import reading
from qsabench.capture import enlarged, layout, synthetic
from qsabench.capture.capture import SAMPLE, Capture
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import read_contents
from qsabench.machine.memory import usable_memory

SAMPLE_FILE = Path(__file__).with_name("sample.safetensors")


def load_capture(
    source: str | os.PathLike[str] = SAMPLE, /, names: Mapping[str, str] | None = None, **settings: Any
) -> Capture:
    """Open "sample", "sample-large", "synthetic-h3" or a file. Tensors are read when they are first used.

    `names` maps standard tensor names to the file's own. `settings` override its recipe.
    """
    name = os.fspath(source)
    if source == enlarged.NAME:
        return _enlarged_sample(names or {}, settings)
    if source == synthetic.NAME:
        tensors, recipe, files = synthetic.tensors(), synthetic.RECIPE, []
    else:
        path = SAMPLE_FILE if source == SAMPLE else Path(source)
        if source != SAMPLE and name == SAMPLE:
            # A user's own capture runs whole, even under the built-in one's name.
            name = f"./{name}"
        with reading(path):
            if not path.exists():
                built_in = f"{SAMPLE}, {synthetic.NAME}, {enlarged.NAME}"
                raise InputError(f"{name}: no such capture. Give a file, or a built-in one: {built_in}.")
        contents = read_contents(path)
        tensors, files = contents.tensors, contents.files
        recipe = Recipe.from_metadata(contents.metadata, name)
    digest = cache(partial(_digest, files, recipe))
    return Capture(name, layout.renamed(tensors, names or {}, name), recipe.changed(settings), digest)


def _enlarged_sample(names: Mapping[str, str], settings: Mapping[str, Any]) -> Capture:
    contents, size = read_contents(SAMPLE_FILE), enlarged.size_for(usable_memory())
    recipe = enlarged.recipe(Recipe.from_metadata(contents.metadata, SAMPLE))
    tensors = layout.renamed(enlarged.tensors(contents.tensors, size), names, enlarged.NAME)

    @cache
    def digest() -> str:
        """Results of different sizes must not be merged or resumed as one."""
        return hashlib.sha256(f"{_digest(contents.files, recipe)} {size}".encode()).hexdigest()

    capture = Capture(enlarged.NAME, tensors, recipe.changed(settings), digest)
    capture.note(enlarged.description(size))
    return capture


def _digest(files: list[Path], recipe: Recipe) -> str:
    """A file's own SHA-256; for a folder, that of its files' digests; for no file, that of the recipe."""
    digests = []
    for path in files:
        with reading(path), path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    if len(digests) == 1:
        return digests[0]
    # Saved results and golden records hold this digest, so settings that generate nothing stay out of it.
    recipe = recipe.changed({"origin": recipe.origin or "real"})
    settings = recipe.model_dump_json(exclude={"rope_precision", "gaps", "remarks"})
    return hashlib.sha256(("".join(digests) or settings).encode()).hexdigest()
