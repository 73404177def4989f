"""Recording one block of a language model, through mlx-lm."""

from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from qsabench.base.errors import InputError, describe, missing_extra
from qsabench.capture.capture import Capture
from qsabench.capture.record import record

DEFAULT_TEXT_FILE = Path(__file__).with_name("prompt.txt")


class _BlockReached(Exception):
    """Carries a block's arguments out of the model, whose later blocks need not run."""


def capture_model(source: str, text: str, tokens: int | None = None, layer: int = 0) -> Capture:
    """Run `text`, cut or repeated to `tokens`, through a model from Hugging Face or a folder."""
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

    block = model.layers[layer]
    args, kwargs = _arguments_of(block, model, prompt)
    capture = record(block, *args, **kwargs)
    if "q" not in capture and "out" not in capture:
        capture.note("The block never calls mx.fast.scaled_dot_product_attention, so there is no q, k or v.")
    name = Path(source).resolve().name if Path(source).exists() else source
    capture.recipe = capture.recipe.changed({"model": name, "layer": layer})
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


def _arguments_of(block: Any, model: Any, prompt: mx.array) -> tuple[Any, Any]:
    original = type(block).__call__

    def intercept(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self is block:
            raise _BlockReached(args, kwargs)
        return original(self, *args, **kwargs)

    try:
        with mock.patch.object(type(block), "__call__", intercept):
            model(prompt)
    except _BlockReached as reached:
        return reached.args[0], reached.args[1]
    raise InputError("The model never called that block. Choose another --layer.")
