"""Language models that are small enough to write in a test."""

import importlib
import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

WORDS = ["?", "the", "ferry", "left", "late", "café", "and", "tide"]
COMMON = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "vocab_size": len(WORDS), "max_position_embeddings": 128,
    "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": True,
}  # fmt: skip
LLAMA3 = {
    "rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0, "high_freq_factor": 4.0,
}  # fmt: skip
# Each kind's configuration, the path to its output projection, and what its recipe should say.
KINDS = {
    "llama": ({"rope_scaling": LLAMA3}, "self_attn.o_proj", {"rope_base": None, "rope_width": 16}),
    "qwen3": ({}, "self_attn.o_proj", {"norm_eps": 1e-6, "rope_base": 1e4}),
    "gemma3_text": ({"sliding_window_pattern": 1}, "self_attn.o_proj", {"scale": 256**-0.5}),
    "phi3": ({"partial_rotary_factor": 0.5}, "self_attn.o_proj", {"rope_width": 8, "qkv_layout": "thirds"}),
    "cohere": ({}, "self_attn.o_proj", {"rope_pairing": "interleaved"}),
    "gpt_neox": (
        {"layer_norm_eps": 1e-5, "rotary_emb_base": 100, "rotary_pct": 0.25, "num_key_value_heads": 4},
        "attention.dense",
        {"rope_width": 4, "qkv_layout": "interleaved"},
    ),
    "gpt2": (
        {"n_ctx": 32, "n_positions": 32, "n_embd": 64, "n_head": 4, "n_layer": 2, "layer_norm_epsilon": 1e-5},
        "attn.c_proj",
        {"rope_width": None},
    ),
}


def tiny_model(folder, kind, dtype=mx.bfloat16, **changes):
    """Write a random model and a word-level tokenizer, as a download would leave them."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = COMMON | {"model_type": kind} | (KINDS[kind][0] if kind in KINDS else {}) | changes
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    mx.random.seed(0)
    parameters = module.Model(module.ModelArgs.from_dict(config)).parameters()
    # Norm weights start as ones, which would hide a replay that forgot them.
    noisy = tree_map(lambda x: (x + 0.1 * mx.random.normal(x.shape)).astype(dtype), parameters)
    weights = dict(tree_flatten(noisy))
    if kind == "gpt2":
        weights = {n.removeprefix("model."): x.T if ".c_" in n else x for n, x in weights.items()}
    if kind == "gpt_neox":
        weights = {n.replace("model.", "gpt_neox.").replace(".h.", ".layers."): x for n, x in weights.items()}
    folder = folder / kind
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "?"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


# On a CPU, MLX multiplies by experts only in float32.
MIXTURE = {"dtype": mx.float32, "num_local_experts": 4, "num_experts_per_tok": 2}


def quantised(folder, bits):
    """A copy of the model in `folder`, beside it."""
    from mlx_lm.utils import load_model

    model, config = load_model(Path(folder))
    nn.quantize(model, 32, bits)
    target = Path(shutil.copytree(folder, f"{folder}-{bits}bit"))
    mx.save_safetensors(str(target / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (target / "config.json").write_text(
        json.dumps(config | {"quantization": {"group_size": 32, "bits": bits}})
    )
    return str(target)
