"""Write a language model with seeded random weights, in a real architecture, as a download would leave it.

python benchmarks/random_model.py FOLDER 1b|8b [BITS]
"""

import json
import sys
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

LLAMA_3_1_8B = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0, "max_position_embeddings": 131072, "tie_word_embeddings": False,
}  # fmt: skip
LLAMA_3_2_1B = LLAMA_3_1_8B | {
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True,
}  # fmt: skip
CONFIGS = {"1b": LLAMA_3_2_1B, "8b": LLAMA_3_1_8B}
TENSORS_A_FILE = 36
GROUP_SIZE = 64


def write_model(folder: Path, config: dict[str, Any], bits: int | None = None) -> None:
    folder.mkdir(parents=True)
    mx.random.seed(0)
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(model, GROUP_SIZE, bits)
        config = config | {"quantization": {"group_size": GROUP_SIZE, "bits": bits}}
    (folder / "config.json").write_text(json.dumps(config))
    weights = tree_flatten(model.parameters())
    # Only what is still to be written stays in memory.
    del model
    for number in range(0, len(weights), TENSORS_A_FILE):
        some, weights = weights[:TENSORS_A_FILE], weights[TENSORS_A_FILE:]
        path = folder / f"model-{number:05}.safetensors"
        mx.save_safetensors(str(path), dict(some))

    # One token for each byte, and names for the rest, so that whatever the model says can be decoded.
    words = sorted(pre_tokenizers.ByteLevel.alphabet())
    words += [f"t{number}" for number in range(len(words), config["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": words[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    write_model(Path(sys.argv[1]), CONFIGS[sys.argv[2]], *map(int, sys.argv[3:]))
