"""Recording one block of a language model."""

from functools import partial

from qsabench.base.errors import InputError
from qsabench.capture.capture import Capture
from qsabench.models.block import find_block, record_inside
from qsabench.models.checkpoint import Access
from qsabench.models.load import load_language_model, repeated


def capture_model(
    source: str,
    text: str,
    tokens: int | None = None,
    layer: int = 0,
    path: str | None = None,
    access: Access | None = None,
    call: int = 0,
) -> Capture:
    """Run `text`, cut or repeated to `tokens`, through a model from Hugging Face or a folder.

    The block is the module at `path`, or else number `layer`.
    """
    loaded = load_language_model(source, access or Access())
    model = loaded.model
    if not 0 <= layer < len(model.layers):
        raise InputError(f"--layer {layer}: {source} has the blocks 0 to {len(model.layers) - 1}.")
    if not loaded.tokenizer:
        raise InputError(f"{source} has no tokenizer. Copy its tokenizer.json into the folder.")
    ids = loaded.tokenizer.encode(text.encode(errors="replace").decode())
    if not ids:
        raise InputError("The text gives no tokens. Give another with --text or --text-file.")
    wanted = tokens or len(ids)
    loaded.check_fits(wanted, "--tokens")

    block = model.layers[layer] if path is None else find_block(model, path)
    capture = record_inside(model, block, partial(model, repeated(ids, wanted)), call)
    capture.recipe = capture.recipe.changed(
        {"origin": "real", "model": loaded.name, "layer": layer if path is None else None}
    )
    if wanted > len(ids):
        capture.note(f"The text has {len(ids):,} tokens, and was repeated to reach {wanted:,}.")
    return capture
