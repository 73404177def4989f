"""The norm, RoPE and layout of q and k in one kernel, while a Llama or Qwen model reads its prompt.

qsabench model HuggingFaceTB/SmolLM2-135M-Instruct --patch examples/fused_preparation.py --decode 0
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.rope_utils import Llama3RoPE

import qsabench
from qsabench.capture.preparation import Angles, Preparation, Rope
from qsabench.kernels.prepare.qkv import prepare_qkv


def tables_of(rope: Any) -> Callable[[int, int], Rope]:
    """The cosines and sines for some positions. All layers ask for the same ones, so the last are kept."""
    if type(rope) not in (nn.RoPE, Llama3RoPE):
        raise qsabench.Skip(f"This patch does not know {type(rope).__name__}.")
    rule = (rope.base, None, rope.scale) if type(rope) is nn.RoPE else (None, rope._freqs, 1.0)

    @lru_cache(maxsize=1)
    def tables(offset: int, tokens: int) -> Rope:
        found = Rope.from_angles(Angles(*rule, offset), tokens, rope.dims, rope.traditional)
        mx.eval(found.cos, found.sin)
        return found

    return tables


def fused(attention: Any, tables: Callable[[int, int], Rope]) -> Callable[..., mx.array]:
    norms = {name: attention[f"{name}_norm"] for name in "qk" if f"{name}_norm" in attention}
    weights = {name: norm.weight for name, norm in norms.items()}
    eps = norms["q"].eps if norms else 0.0

    def call(x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
        batch, tokens, _ = x.shape
        # A new token's tables would cost more to make than the kernel saves.
        if batch > 1 or tokens == 1:
            return attention(x, mask, cache)
        q = attention.q_proj(x).reshape(tokens, attention.n_heads, -1)
        k, v = (attention[name](x).reshape(tokens, attention.n_kv_heads, -1) for name in ("k_proj", "v_proj"))
        rope = tables(0 if cache is None else cache.offset, tokens)
        q, k, v = prepare_qkv(q, k, v, Preparation(weights, eps, rope))
        if cache is not None:
            k, v = cache.update_and_fetch(k, v)
        out = scaled_dot_product_attention(q, k, v, cache=cache, scale=attention.scale, mask=mask)
        return attention.o_proj(out.transpose(0, 2, 1, 3).reshape(1, tokens, -1))

    return call


def patch(model: Any) -> None:
    if model.model_type not in ("llama", "mistral", "qwen2", "qwen3"):
        raise qsabench.Skip(f"This patch does not know the attention of {model.model_type}.")
    tables = tables_of(model.layers[0].self_attn.rope)
    qsabench.replace_modules(model, "layers.*.self_attn", lambda attention: fused(attention, tables))
