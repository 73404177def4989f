"""Tiny random models of mlx-lm's architectures, saved as a download would leave them."""

import importlib
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

LAYERS = 4
# Each architecture reads the keys that it knows. With so small an epsilon, a norm cancels a scale entirely.
COMMON = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": LAYERS,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 256,
    "rms_norm_eps": 1e-8, "layer_norm_eps": 1e-8, "layer_norm_epsilon": 1e-8, "norm_eps": 1e-8,
    "rope_theta": 1e4, "rope_scaling": None, "tie_word_embeddings": False, "partial_rotary_factor": 0.5,
    "attention_bias": True, "mlp_bias": True, "use_bias": True, "use_qkv_bias": True, "use_qk_norm": True,
    "num_layers": LAYERS,
}  # fmt: skip
EXPERTS = {
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2,
    "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "shared_intermediate_size": 64,
    "n_shared_experts": 1, "num_shared_experts": 1, "norm_topk_prob": True, "routed_scaling_factor": 1.0,
    "first_k_dense_replace": 1, "decoder_sparse_step": 1, "mlp_only_layers": [],
    "n_group": 2, "topk_group": 1,
}  # fmt: skip
LATENT = {
    "kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32,
    "num_key_value_heads": 2,
}  # fmt: skip
WINDOWS = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"] * 2}
STATE_SPACE = {
    "state_size": 32, "conv_kernel": 4, "use_conv_bias": True, "time_step_rank": 32, "n_groups": 1,
    "mamba_d_conv": 4, "mamba_d_state": 32, "mamba_expand": 2, "mamba_n_heads": 4, "mamba_d_head": 32,
    "mamba_n_groups": 1, "mamba_proj_bias": True, "mamba_conv_bias": True,
}  # fmt: skip
LINEAR_ATTENTION = {
    "linear_num_value_heads": 2, "linear_num_key_heads": 2, "linear_key_head_dim": 32,
    "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4, "full_attention_interval": 2,
}  # fmt: skip
GRANITE = {
    "logits_scaling": 2.0, "attention_multiplier": 0.2, "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
}  # fmt: skip
MINICPM = {"dim_model_base": 32, "scale_depth": 1.4, "scale_emb": 12}
LFM = {"conv_bias": True, "conv_L_cache": 3, "layer_types": ["conv", "full_attention"] * 2}
ALL_HEADS = {"num_key_value_heads": 2}
GPT = {"n_embd": 64, "n_head": 2, "n_layer": LAYERS, "n_positions": 256, "n_ctx": 256, "n_inner": 128}

PLAIN = [
    "llama", "qwen2", "qwen3", "gemma", "gemma2", "glm", "glm4", "phi3", "cohere", "starcoder2", "olmo2",
    "helium", "internlm2", "internlm3", "exaone", "ernie4_5", "mimo", "seed_oss", "smollm3", "stablelm",
    "hunyuan_v1_dense",
]  # fmt: skip

ARCHITECTURES = {
    **{name: {} for name in PLAIN},
    "phi": ALL_HEADS,
    "gpt_bigcode": GPT | {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "nemotron": {"hidden_act": "relu2"},
    "apertus": {"post_norm": False, "qk_norm": True},
    "granite": GRANITE,
    "minicpm": MINICPM,
    "gemma3_text": {"sliding_window": 8, "sliding_window_pattern": 2},
    "cohere2": {"sliding_window": 8, "sliding_window_pattern": 2},
    "exaone4": {"sliding_window": 8, "sliding_window_pattern": "LG"},
    "olmo3": WINDOWS,
    "gpt_oss": EXPERTS | WINDOWS,
    "afmoe": EXPERTS | WINDOWS | {"num_dense_layers": 1},
    "mixtral": EXPERTS,
    "qwen2_moe": EXPERTS,
    "qwen3_moe": EXPERTS,
    "olmoe": EXPERTS,
    "glm4_moe": EXPERTS,
    "dots1": EXPERTS,
    "bailing_moe": EXPERTS,
    "minimax": EXPERTS | {"rotary_dim": 16},
    "granitemoe": EXPERTS | GRANITE,
    "deepseek": EXPERTS,
    "deepseek_v3": EXPERTS | LATENT,
    "glm4_moe_lite": EXPERTS | LATENT,
    "minicpm3": LATENT | MINICPM | {"rope_scaling": {}},
    "youtu_llm": LATENT,
    "mamba": STATE_SPACE,
    "mamba2": STATE_SPACE | {"num_heads": 4, "time_step_limit": [0.001, 100.0]},
    "jamba": STATE_SPACE | EXPERTS | {
        "attn_layer_offset": 1, "attn_layer_period": 2, "expert_layer_offset": 1, "expert_layer_period": 2,
        "mamba_dt_rank": 32,
    },
    "falcon_h1": STATE_SPACE | {"mamba_d_ssm": 128},
    "granitemoehybrid": STATE_SPACE | EXPERTS | GRANITE | {"layer_types": ["mamba", "attention"] * 2},
    "qwen3_next": LINEAR_ATTENTION | EXPERTS,
    "lfm2": LFM | {
        "block_dim": 64, "block_ff_dim": 128, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": False,
    },
    "lfm2_moe": LFM | EXPERTS | {"use_expert_bias": True, "num_dense_layers": 1},
    "rwkv7": {"a_low_rank_dim": 32, "v_low_rank_dim": 32, "gate_low_rank_dim": 32, "decay_low_rank_dim": 32},
}  # fmt: skip


def has_experts(name: str) -> bool:
    return "num_experts" in ARCHITECTURES[name]


def write_model(folder: Path, name: str, precision: str, seed: int) -> None:
    """`precision` is bfloat16, float16, or 4-bit, whose other weights are bfloat16."""
    config = COMMON | ARCHITECTURES[name] | {"model_type": name}
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(seed)
    model = module.Model(module.ModelArgs.from_dict(config))
    dtype = mx.float16 if precision == "float16" else mx.bfloat16

    def drawn(path: str, array: mx.array) -> mx.array:
        noise = mx.random.normal(array.shape)
        # Some norms have a weight for each head, and start as zeros, which would flatten the attention.
        if path.endswith("norm.weight"):
            return (1 + noise / 10).astype(dtype)
        is_matrix = array.ndim > 1 and path.endswith("weight") and "conv" not in path.split(".")[-2]
        return (noise * array.shape[-1] ** -0.5 if is_matrix else array + noise / 10).astype(dtype)

    model.update(tree_map_with_path(drawn, model.parameters()))
    if precision == "4-bit":
        config["quantization"] = {"group_size": 32, "bits": 4}
        nn.quantize(model, 32, 4, class_predicate=lambda _, module: hasattr(module, "to_quantized"))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
