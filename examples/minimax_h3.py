"""Every fused call in the blocks of mlx-vlm's MiniMax-H3 transformer, exactly or in rotated int8.

Call `patch(transformer)` or `patch(transformer, int8=True)` after loading it. Its layers may be quantised.
`int8_attention=True` also makes the attention 8-bit wherever that is quicker. To judge its quality on a
machine where it is not, pass `int8_attention="always"`. Attention under a mask is never 8-bit.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

import qsabench
from qsabench import kernels
from qsabench.kernels.attention.fast import choose

# The shortest sequence on which 8-bit attention is known to gain.
INT8_ATTENTION_TOKENS = 4000


def fused(block: Any, int8: bool = False, int8_attention: bool | str = False) -> Callable[..., mx.array]:
    attention, (projection, _, down) = block.attn, block.ff.net
    for part in (attention, block.ff):
        kernels.accelerate(part, int8=int8)

    def attended(q: mx.array, k: mx.array, v: mx.array, steps: kernels.Preparation, mask: Any) -> mx.array:
        if int8_attention and mask is None:
            long = q.shape[1] >= INT8_ATTENTION_TOKENS
            if int8_attention == "always" or (
                long and not choose(q, k, v, steps, scale=attention.scale).reason
            ):
                return kernels.int8_attention(q, k, v, steps, scale=attention.scale)
        q, k, v = kernels.prepare_qkv(q, k, v, steps)
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=attention.scale, mask=mask).swapaxes(1, 2)

    def call(x: mx.array, modulation: Any, index: mx.array, tables: Any, mask: Any = None) -> mx.array:
        def normed(x: mx.array, norm: Any, shift: mx.array, scale: mx.array) -> Any:
            return kernels.modulated_norm(x, norm.weight, scale, shift, norm.eps, index=index, int8=int8)

        def added(y: mx.array, layer: Any, gate: mx.array, x: mx.array) -> mx.array:
            return kernels.gated_residual(y, kernels.weight_of(layer), gate, x, index=index)

        y = normed(x, block.norm1, *modulation[:2])
        q, k, v = (
            kernels.linear(y, kernels.weight_of(attention[name])).reshape(*x.shape[:2], attention.heads, -1)
            for name in ("to_q", "to_k", "to_v")
        )
        # The model's tables hold each angle twice.
        rope = kernels.Rope(*(mx.split(table, 2, axis=1)[0] for table in tables))
        norms = {"q": attention.norm_q.weight, "k": attention.norm_k.weight}
        y = attended(q, k, v, kernels.Preparation(norms, attention.norm_q.eps, rope), mask)
        x = added(y.flatten(2), attention.to_out[0], modulation[2], x)

        y = normed(x, block.norm2, *modulation[3:5])
        return added(
            kernels.swiglu(y, kernels.weight_of(projection.proj), value_first=True), down, modulation[5], x
        )

    return call


def patch(model: Any, int8: bool = False, int8_attention: bool | str = False) -> None:
    replacement = partial(fused, int8=int8, int8_attention=int8_attention)
    qsabench.replace_modules(model, "transformer_blocks.*", replacement)
