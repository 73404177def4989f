"""mlx-vlm's H3 block under `torch.compile`, with fp8 products or with comfy-kitchen's rotated int8."""

import importlib
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from _torch_on_gpu import shared

LARGEST_FP8 = 448


def block_in_torch(torch: Any, block: Any, comfy: Any) -> Callable[..., Any]:
    """A function of the block's inputs. Without `comfy`, each row of both operands is scaled to fp8."""
    functional, attention = torch.nn.functional, importlib.import_module("torch.nn.attention")
    value, gate = mx.split(block.ff.net[0].proj.weight, 2)
    dense = {
        "qkv": mx.concatenate([block.attn[f"to_{name}"].weight for name in "qkv"]),
        "out": block.attn.to_out[0].weight,
        "fc1": mx.concatenate([gate, value]),
        "fc2": block.ff.net[2].weight,
    }
    weights = {name: shared(weight) for name, weight in dense.items()}
    product = _int8_product(torch, weights, comfy) if comfy else _fp8_product(torch, weights)
    norms = (block.norm1, block.norm2, block.attn.norm_q, block.attn.norm_k)
    norm1, norm2, q_norm, k_norm = (shared(norm.weight).clone() for norm in norms)
    heads, head_width, eps = block.attn.heads, block.attn.head_dim, block.norm1.eps

    def prepared(y: Any, weight: Any, cos: Any, sin: Any) -> Any:
        # Inductor fuses a rotation with the norm only if it is one expression over the whole head.
        turned, channels = cos.shape[1], torch.arange(head_width, device=y.device)
        cos = functional.pad(cos, (0, head_width - turned), value=1.0)[:, None]
        sin = functional.pad(sin, (0, head_width - turned))[:, None] * torch.where(
            channels < turned // 2, -1, 1
        )
        wide = y.float()
        factor, wide = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps), wide * weight
        return ((wide * cos + wide[..., (channels + turned // 2) % turned] * sin) * factor).to(y.dtype)

    def run(x: Any, modulation: Any, index: Any, tables: Any) -> Any:
        def normed(x: Any, weight: Any, shift: Any, scale: Any) -> Any:
            return functional.rms_norm(x, weight.shape, weight, eps) * (1 + scale[index]) + shift[index]

        x = x[0]
        q, k, v = (
            product(normed(x, norm1, *modulation[:2]), "qkv").view(len(x), -1, head_width).split(heads, 1)
        )
        q, k = prepared(q, q_norm, *tables), prepared(k, k_norm, *tables)
        with attention.sdpa_kernel([attention.SDPBackend.CUDNN_ATTENTION]):
            attended = functional.scaled_dot_product_attention(*(y[None].transpose(1, 2) for y in (q, k, v)))
        x = x + modulation[2][index] * product(attended[0].transpose(0, 1).reshape(len(x), -1), "out")
        hidden = product(normed(x, norm2, *modulation[3:5]), "fc1")
        return (x + modulation[5][index] * product(hidden, "fc2"))[None]

    compiled: Callable[..., Any] = torch.compile(run, dynamic=False, fullgraph=True)
    return compiled


def _fp8_product(torch: Any, weights: dict[str, Any]) -> Callable[[Any, str], Any]:
    """The product with a layer's weight. For fc2, the SwiGLU comes first."""

    def rounded(x: Any) -> tuple[Any, Any]:
        scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / LARGEST_FP8
        return (x.float() / scales).to(torch.float8_e4m3fn), scales

    stored = {name: rounded(weight) for name, weight in weights.items()}

    def product(x: Any, name: str) -> Any:
        if name == "fc2":
            gate, value = x.chunk(2, -1)
            x = torch.nn.functional.silu(gate) * value
        (left, left_scales), (right, right_scales) = rounded(x), stored[name]
        return torch._scaled_mm(
            left, right.T, left_scales, right_scales.T, out_dtype=x.dtype, use_fast_accum=True
        )

    return product


def _int8_product(torch: Any, weights: dict[str, Any], comfy: Any) -> Callable[[Any, str], Any]:
    """The same in int8. comfy-kitchen fuses the SwiGLU with its rounding."""
    eager = importlib.import_module("comfy_kitchen.backends.eager.quantization")
    stored = {name: eager.quantize_int8_convrot_weight(weight, 256) for name, weight in weights.items()}

    # As an operator of its own, so that the block stays one graph.
    @torch.library.custom_op(
        "qsabench_peers::int8_linear",
        mutates_args=(),
        schema="(Tensor x, Tensor codes, Tensor scales, bool swiglu) -> Tensor",
    )
    def int8_linear(x: Any, codes: Any, scales: Any, swiglu: bool) -> Any:
        return comfy.int8_linear(
            x, codes, scales, convrot=True, out_dtype=x.dtype, input_act="swiglu" if swiglu else None
        )

    int8_linear.register_fake(lambda x, codes, scales, swiglu: x.new_empty(len(x), len(codes)))
    return lambda x, name: int8_linear(x, *stored[name], name == "fc2")
