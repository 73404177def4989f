"""Records what a language model's attention receives, for the `real` trials of attention_int8.py.

    python benchmarks/record_attention.py FILE.safetensors

The model runs under torch in float32, and q, k and v are saved in bfloat16, after RoPE,
as [tokens, heads, width].
"""

import importlib
import sys
from importlib.resources import files
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import mlx.core as mx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Every block on the built-in story. On Python's manual, one key head of two blocks with strong sinks.
SHORT_TOKENS, SHORT_BLOCKS = 256, range(30)
LONG_TOKENS, LONG_BLOCKS = 4181, (7, 23)


def operands(model: Any, ids: list[int]) -> list[list[mx.array]]:
    """Each block's q, k and v."""
    torch = importlib.import_module("torch")
    name, functions = "scaled_dot_product_attention", torch.nn.functional
    with torch.no_grad(), mock.patch.object(functions, name, wraps=getattr(functions, name)) as attention:
        model(torch.tensor([ids]))
    return [
        [mx.array(x[0].numpy()).swapaxes(0, 1).astype(mx.bfloat16) for x in call.args[:3]]
        for call in attention.call_args_list
    ]


def main(path: str) -> None:
    transformers = importlib.import_module("transformers")
    model = transformers.AutoModel.from_pretrained(MODEL, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    story = (files("qsabench.models") / "prompt.txt").read_text(encoding="utf-8")
    short = operands(model, tokenizer.encode(story)[:SHORT_TOKENS])
    long = operands(model, tokenizer.encode(topics["compound"])[:LONG_TOKENS])

    saved = {}
    for block in SHORT_BLOCKS:
        for name, x in zip("qkv", short[block], strict=True):
            saved[f"{SHORT_TOKENS}.{block}.{name}"] = x
    for block in LONG_BLOCKS:
        key_heads = long[block][1].shape[1]
        for name, x in zip("qkv", long[block], strict=True):
            saved[f"{LONG_TOKENS}.{block}.{name}"] = x[:, : x.shape[1] // key_heads]
    mx.save_safetensors(path, saved)


if __name__ == "__main__":
    main(sys.argv[1])
