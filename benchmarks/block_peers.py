"""The `block` scenario, and in the same run our block and preparation against `torch.compile`.

    qsabench run benchmarks/block_peers.py --capture synthetic-h3

The peers need an NVIDIA GPU and torch. A peer is the control, so a speedup above 1 is ours. Both sides read
the same buffers. The peer's control is the fastest of its forms, each replayed from a CUDA graph or not.

`dequantize` is the 8-bit block against stock MLX that decodes each weight and multiplies densely. Where
`mx.quantized_matmul` is slow, that is the harder control.
"""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import mlx.core as mx
from _torch_on_gpu import in_graph, require, shared

import qsabench
from qsabench.capture.preparation import OPERANDS, Preparation
from qsabench.kernels.prepare.fused import PREPARE
from qsabench.suites.block import block, block_weights, decoded_matmul
from qsabench.suites.block_steps import BlockWeights, forward, unfused

# Inductor fuses a rotation with the norm only if it is one expression over the whole head.
ROTATIONS = ("by index", "by cat")


@qsabench.benchmark()
def torch_compile(capture: qsabench.Capture, backend: str) -> qsabench.Case:
    @cache
    def compiled(rotation: str) -> Callable[..., Any]:
        torch = require(backend)
        function = _block_in_torch(torch, block_weights(capture, None), rotation)
        return _compile(torch, function)

    case = block(capture, backend)
    return replace(case, control=_peer(compiled), candidates={"all": case.candidates["all"]}, view=_tensors)


@qsabench.benchmark()
def torch_compile_prepare(capture: qsabench.Capture, backend: str) -> qsabench.Case:
    """The preparation alone, with contiguous [1, heads, tokens, width] outputs."""

    @cache
    def compiled(rotation: str) -> Callable[..., Any]:
        torch = require(backend)
        prepared = _preparation_in_torch(torch, capture.preparation(), rotation)
        return _compile(torch, lambda *operands: [y.contiguous() for y in prepared(*operands)])

    def ours(*operands: mx.array) -> qsabench.Candidate:
        choice = PREPARE.choose(dict(zip(OPERANDS, operands, strict=True)), capture.preparation())
        return qsabench.Candidate(
            lambda q, k, v: list(choice.function({"q": q, "k": k, "v": v}).values()),
            implementation=choice.implementation,
        )

    return qsabench.Case(
        inputs=lambda: [capture[name] for name in OPERANDS],
        control=_peer(compiled),
        candidates={"qkv": qsabench.Deferred(ours)},
        view=_tensors,
        bytes=lambda _: 2 * sum(capture[name].nbytes for name in OPERANDS),
    )


@qsabench.benchmark(bits=[8])
def dequantize(capture: qsabench.Capture, backend: str, bits: int) -> qsabench.Case:
    weights = cache(partial(block_weights, capture, bits))

    def stock(apart: bool, *_: mx.array) -> Callable[..., mx.array]:
        return mx.compile(partial(forward, unfused(decoded_matmul, apart), weights()))

    label = "stock MLX under mx.compile, mx.dequantize before each matmul"
    forms = {label: False, f"{label}, one for each of q, k, v, gate and value": True}
    control = qsabench.Fastest(
        {name: qsabench.Deferred(partial(stock, each)) for name, each in forms.items()}
    )
    case = block(capture, backend, bits)
    return replace(case, control=control, candidates={"all": case.candidates["all"]})


def _compile(torch: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    # Inductor times a few launch configs on the first call, and should not inherit picks from a busy GPU.
    return torch.compile(function, dynamic=False, fullgraph=True, options={"autotune_local_cache": False})


def _peer(compiled: Callable[[str], Callable[..., Any]]) -> qsabench.Fastest:
    def option(rotation: str, graphed: bool, *inputs: mx.array) -> Callable[..., Any]:
        call = partial(compiled(rotation), *map(shared, inputs))
        launched = in_graph(call) if graphed else call
        return lambda *_: launched()

    return qsabench.Fastest(
        {
            f"torch.compile, RoPE {rotation}{', in a CUDA graph' * graphed}": qsabench.Deferred(
                partial(option, rotation, graphed)
            )
            for rotation, graphed in product(ROTATIONS, (True, False))
        }
    )


def _tensors(outputs: Any) -> list[Any]:
    """Both sides' outputs in torch, so that they are compared on the GPU."""
    listed = outputs if isinstance(outputs, list) else [outputs]
    return [shared(y).clone() if isinstance(y, mx.array) else y for y in listed]


def _preparation_in_torch(torch: Any, preparation: Preparation, rotation: str) -> Callable[..., list[Any]]:
    """q, k and v from [tokens, heads, width] to [1, heads, tokens, width], computed in float32."""
    rope, eps = preparation.rope, preparation.eps
    if not rope or rope.interleaved or len(preparation.norms) != 2:
        raise qsabench.Skip("The peer is written for a q/k norm, and RoPE that pairs a head's halves.")
    q_norm, k_norm = (shared(preparation.norms[name]) for name in "qk")
    cos, sin = (shared(table)[:, None] for table in (rope.cos, rope.sin))
    turned, half, width = rope.width, rope.width // 2, len(q_norm)
    unturned = cos.new_ones(len(cos), 1, width - turned)
    wide_cos, wide_sin = torch.cat([cos, cos, unturned], -1), torch.cat([-sin, sin, 0 * unturned], -1)

    def prepare(x: Any, weight: Any) -> Any:
        y = x.float()
        factor, y = torch.rsqrt(y.square().mean(-1, keepdim=True) + eps), y * weight
        if rotation == "by index":
            partners = y[..., (torch.arange(width, device=x.device) + half) % turned]
            return ((y * wide_cos + partners * wide_sin) * factor).to(x.dtype)
        a, b, rest = (y * factor).split([half, half, width - turned], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(x.dtype)

    return lambda q, k, v: [y[None].transpose(1, 2) for y in (prepare(q, q_norm), prepare(k, k_norm), v)]


def _block_in_torch(torch: Any, weights: BlockWeights, rotation: str) -> Callable[..., Any]:
    """`block_steps.forward`, with each of torch's attention kernels allowed, and cuDNN's preferred."""
    functional, attention = torch.nn.functional, importlib.import_module("torch.nn.attention")
    kinds = [getattr(attention.SDPBackend, f"{name}_ATTENTION") for name in ("CUDNN", "FLASH")]
    linears, norms = (
        {name: shared(each) for name, each in weights.linears.items()},
        shared(mx.stack(weights.norms)),
    )
    prepared = _preparation_in_torch(torch, weights.preparation, rotation)
    heads, head_width, eps = list(weights.heads), weights.head_width, weights.preparation.eps
    options = {"scale": weights.scale, "is_causal": weights.causal, "enable_gqa": heads[0] != heads[1]}

    def run(x: Any, modulation: Any, index: Any) -> Any:
        tokens, width = x.shape
        scale, shift, gate = modulation[0][:, index]
        normed = functional.rms_norm(x, (width,), norms[0], eps) * (1 + scale) + shift
        q, k, v = prepared(*(normed @ linears["qkv"].T).view(tokens, -1, head_width).split(heads, 1))
        with attention.sdpa_kernel(kinds, set_priority=True):
            attended = functional.scaled_dot_product_attention(q, k, v, **options)
        x = x + gate * (attended[0].transpose(0, 1).reshape(tokens, -1) @ linears["out"].T)

        scale, shift, gate = modulation[1][:, index]
        normed = functional.rms_norm(x, (width,), norms[1], eps) * (1 + scale) + shift
        gates, values = (normed @ linears["fc1"].T).chunk(2, -1)
        return x + gate * ((functional.silu(gates) * values) @ linears["fc2"].T)

    return run
