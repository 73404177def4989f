"""examples/minimax_h3.py on one block of mlx-vlm's MiniMax-H3 transformer, at full width with seeded weights.

    qsabench run benchmarks/h3_block.py --kernels --out results/h100-h3.json

`block` is against the stock block under `mx.compile`. In `torch_fp8` and `comfy_int8` a peer is the control,
so a speedup above 1 is ours. `int8_matmul` times each product alone. Errors are those of the block's update,
its output less its input, against the block in float32.
"""

import importlib
import runpy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
from _h3_torch import block_in_torch
from _torch_on_gpu import in_graph, require, shared
from mlx.utils import tree_map

import qsabench
from qsabench import kernels
from qsabench.kernels.matmul.linear import choose
from qsabench.kernels.matmul.plain import Epilogue

fused = runpy.run_path(str(Path(__file__).parents[1] / "examples/minimax_h3.py"))["fused"]

TOKENS, WIDTH, HEADS, HIDDEN, ROTATED = 4181, 5376, 56, 14336, 96
MODULATION_ROWS = 6
LAYERS = {
    "qkv": (3 * 128 * HEADS, WIDTH),
    "out": (WIDTH, 128 * HEADS),
    "fc1": (2 * HIDDEN, WIDTH),
    "fc2": (WIDTH, HIDDEN),
}
# Four int8 products in a row, each with an error of 1.3%.
INT8_TOLERANCE = qsabench.Tolerance(relative_rmse=0.04)


@qsabench.benchmark()
def block(backend: str, tokens: int = TOKENS) -> qsabench.Case:
    control = qsabench.Deferred(
        lambda *_: qsabench.Candidate(mx.compile(new_block(backend)), implementation="mx.compile")
    )
    return _case(backend, tokens, control, {"bfloat16": _ours(backend, False), "int8": _ours(backend, True)})


@qsabench.benchmark()
def torch_fp8(backend: str, tokens: int = TOKENS) -> qsabench.Case:
    return _case(backend, tokens, _peer(backend, "fp8"), {"int8": _ours(backend, True, tolerance=None)})


@qsabench.benchmark()
def comfy_int8(backend: str, tokens: int = TOKENS) -> qsabench.Case:
    return _case(backend, tokens, _peer(backend, "comfy"), {"int8": _ours(backend, True, tolerance=None)})


@qsabench.benchmark(layer=list(LAYERS))
def int8_matmul(backend: str, layer: str, tokens: int = TOKENS) -> qsabench.Case:
    """The kernel against itself, so that no other work shares the power budget."""
    outputs, depth = LAYERS[layer]

    def inputs() -> tuple[Any, ...]:
        _needs_gpu(backend)
        return kernels.quantize_int8(_normal(tokens, depth)), kernels.Int8Weight.of(_normal(outputs, depth))

    def product(x: kernels.Int8Activation, weight: kernels.Int8Weight) -> qsabench.Candidate:
        return qsabench.Candidate(
            kernels.linear, implementation=choose(Epilogue.NONE, x, weight).implementation
        )

    return qsabench.Case(
        inputs=inputs, control=qsabench.Deferred(product), flops=2 * tokens * outputs * depth
    )


def _case(backend: str, tokens: int, control: Any, candidates: dict[str, Any]) -> qsabench.Case:
    inputs = cache(partial(_inputs, backend, tokens))

    def update(y: Any) -> mx.array:
        # MLX takes no CUDA tensor, so a peer's output comes by way of the host.
        wide = y.astype(mx.float32) if isinstance(y, mx.array) else mx.array(y.float().cpu().numpy())
        return wide - inputs()[0]

    def in_float32(x: mx.array, modulation: Any, *rest: Any) -> mx.array:
        wide = new_block(backend)
        wide.set_dtype(mx.float32)
        y: mx.array = wide(x.astype(mx.float32), [each.astype(mx.float32) for each in modulation], *rest)
        return y

    flops = (
        2 * tokens * sum(outputs * depth for outputs, depth in LAYERS.values()) + 4 * tokens**2 * HEADS * 128
    )
    return qsabench.Case(
        inputs=inputs, control=control, candidates=candidates, view=update, reference=in_float32, flops=flops
    )


def _ours(
    backend: str, int8: bool, tolerance: qsabench.Tolerance | None = INT8_TOLERANCE
) -> qsabench.Deferred:
    def build(*_: Any) -> qsabench.Candidate:
        return qsabench.Candidate(
            mx.compile(fused(new_block(backend), int8)), tolerance=tolerance if int8 else None
        )

    return qsabench.Deferred(build)


def _peer(backend: str, kind: str) -> qsabench.Deferred:
    def build(*inputs: Any) -> qsabench.Candidate:
        torch = require(backend)
        function = block_in_torch(
            torch, new_block(backend), require(backend, "comfy_kitchen") if kind == "comfy" else None
        )
        replay: Callable[[], Any] = in_graph(partial(function, *tree_map(shared, inputs)))
        return qsabench.Candidate(
            lambda *_: replay(), implementation=f"torch.compile with {kind}, in a CUDA graph"
        )

    return qsabench.Deferred(build)


def new_block(backend: str) -> Any:
    """A new block. All of them share one set of weights."""
    _needs_gpu(backend)
    try:
        h3 = importlib.import_module("mlx_vlm.models.minimax_h3.transformer")
    except ImportError:
        raise qsabench.Skip("This needs mlx-vlm 0.8.6 or later.") from None
    made = h3.MiniMaxH3TransformerBlock(h3.MiniMaxH3TransformerConfig())
    # The modulation is an input, so its projection never runs.
    del made.adaln_proj
    seeds = iter(range(100))
    return made.update(tree_map(lambda x: _parameter(x.shape, next(seeds)), made.parameters()))


@cache
def _parameter(shape: tuple[int, ...], seed: int) -> mx.array:
    values = mx.random.normal(shape, key=mx.random.key(seed))
    made = (1 + values / 10 if len(shape) == 1 else values * shape[1] ** -0.5).astype(mx.bfloat16)
    mx.eval(made)
    return made


def _inputs(backend: str, tokens: int) -> tuple[Any, ...]:
    _needs_gpu(backend)
    angles = mx.tile(mx.random.uniform(0, 6, (tokens, ROTATED // 2)), 2)
    modulation = tuple(_normal(MODULATION_ROWS, WIDTH) / 2 for _ in range(6))
    index = mx.random.randint(0, MODULATION_ROWS, (tokens,))
    return _normal(1, tokens, WIDTH), modulation, index, (mx.cos(angles), mx.sin(angles))


def _normal(*shape: int) -> mx.array:
    return mx.random.normal(shape).astype(mx.bfloat16)


def _needs_gpu(backend: str) -> None:
    if backend == "cpu":
        raise qsabench.Skip("This block takes minutes without a GPU.")
