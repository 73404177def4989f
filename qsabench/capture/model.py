"""Recording one block of a language model, through mlx-lm."""

from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.base.errors import InputError, describe, missing_extra
from qsabench.capture.block import find_block, record_inside
from qsabench.capture.capture import Capture

DEFAULT_TEXT_FILE = Path(__file__).with_name("prompt.txt")


def capture_model(
    source: str, text: str, tokens: int | None = None, layer: int = 0, path: str | None = None
) -> Capture:
    """Run `text`, cut or repeated to `tokens`, through a model from Hugging Face or a folder.

    The block is the module at `path`, or else number `layer`.
    """
    model, tokenizer, config = _load(source)
    if not 0 <= layer < len(model.layers):
        raise InputError(f"--layer {layer}: {source} has the blocks 0 to {len(model.layers) - 1}.")
    ids = tokenizer.encode(text.encode(errors="replace").decode())
    if not ids:
        raise InputError("The text gives no tokens. Give another with --text or --text-file.")
    wanted = tokens or len(ids)
    # A learned position table has `n_positions` rows, and MLX would read past its end without an error.
    if wanted > config.get("n_positions", wanted):
        raise InputError(f"{source} takes at most {config['n_positions']} tokens. Lower --tokens.")
    prompt = mx.array((ids * -(-wanted // len(ids)))[:wanted])[None]

    capture = record_inside(model, [prompt], model.layers[layer] if path is None else find_block(model, path))
    name = Path(source).resolve().name if Path(source).exists() else source
    capture.recipe = capture.recipe.changed({"model": name, "layer": layer if path is None else None})
    if wanted > len(ids):
        capture.note(f"The text has {len(ids):,} tokens, and was repeated to reach {wanted:,}.")
    return capture


def _load(source: str) -> tuple[Any, Any, dict[str, Any]]:
    try:
        from mlx_lm import load
    except ImportError:
        raise missing_extra("`qsabench capture`", "capture") from None
    if source.startswith((".", "/", "~")) and not Path(source).is_dir():
        raise InputError(f"{source}: no such folder. Give a model's folder, or its name on Hugging Face.")
    try:
        model, tokenizer, config = load(source, lazy=True, return_config=True)
    except Exception as error:  # The hub, the tokenizer and mlx-lm each have errors of their own.
        raise InputError(
            f"{source}: cannot load the model ({describe(error).splitlines()[0]}). Give a Hugging Face "
            "name, or a folder with config.json and safetensors weights, of a kind that mlx-lm supports."
        ) from None
    return model, tokenizer, config
