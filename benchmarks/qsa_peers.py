"""Our QSA kernels against those of vLLM, SGLang and FlashInfer, at 128K tokens.

    qsabench run benchmarks/qsa_peers.py --set peers=FOLDER

It needs a Hopper GPU, torch, Triton and apache-tvm-ffi. The peers' sources are read from FOLDER, and fetched
into it first if they are not there, which takes pip and nvcc. The peer is the control, so a speedup above 1
is ours. docs/kernels/qsa-cuda.md says how the sides differ.
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.kernels.qsa import Config, cuda, fast
from qsabench.suites.qsa_attention import HEADS, KEY_HEADS, SCALE, WIDTH, draw_blocks
from qsabench.suites.qsa_shapes import RATIO, Shape, as_candidate
from qsabench.suites.qsa_view import near_the_cut, settled_blocks

CONTEXT, ROWS, INDEXER = 131072, (1, 8, 2048), Config()
ENGINES, SELECTIONS = ("vLLM", "SGLang", "FlashInfer"), ("overlapping", "random")
TOP_KS = ("SGLang's top-k", "torch.topk")
# One row has no neighbour to overlap with.
ATTENTION_CASES = [
    {"rows": rows, "selection": selection, "peer": peer}
    for rows in ROWS
    for selection in SELECTIONS
    for peer in ENGINES
    if (rows, selection) != (1, "overlapping")
]


@qsabench.benchmark(rows=ROWS)
def select(rows: int, peers: str = "") -> qsabench.Case:
    shape = Shape(rows, CONTEXT, INDEXER.topk)
    operands = _operands((rows, INDEXER.heads, INDEXER.head_dim), (shape.blocks, INDEXER.head_dim))
    undecided = cache(lambda: near_the_cut(*operands(), shape))

    def control(top_k: str, queries: mx.array, pooled: mx.array) -> Any:
        return _engines(peers).selection(top_k, queries, pooled, shape)

    def view(output: Any) -> dict[str, mx.array]:
        blocks = output if isinstance(output, tuple) else (output, output >= 0)
        return settled_blocks(blocks, undecided(), shape)

    return qsabench.Case(
        inputs=operands,
        control=qsabench.Fastest({name: qsabench.Deferred(partial(control, name)) for name in TOP_KS}),
        candidates={"fused": qsabench.Deferred(_ours("select", shape.topk, shape.pos, RATIO))},
        view=view,
        flops=2 * rows * INDEXER.heads * INDEXER.head_dim * shape.blocks,
    )


@qsabench.benchmark(cases=ATTENTION_CASES)
def attend(rows: int, selection: str, peer: str, peers: str = "") -> qsabench.Case:
    """Each side gets the selection and the cache in its own layout, made outside the clock.

    Each engine is a control of its own, because one can be the best by device time and the other when queued.
    """
    if peer not in ENGINES or selection not in SELECTIONS:
        raise qsabench.InputError(
            f"peer should be {' or '.join(ENGINES)}, and selection {' or '.join(SELECTIONS)}."
        )
    shape = Shape(rows, CONTEXT, INDEXER.topk)
    blocks = cache(partial(draw_blocks, shape, selection == "overlapping"))

    def control(*inputs: mx.array) -> Any:
        return _engines(peers).attention(peer, *inputs, *blocks(), shape)

    def ours(*inputs: mx.array) -> qsabench.Candidate:
        return _ours("attend", *blocks(), shape.pos, RATIO, SCALE)(*inputs)

    return qsabench.Case(
        inputs=_operands((rows, HEADS, WIDTH), *2 * [(KEY_HEADS, CONTEXT, WIDTH)]),
        control=qsabench.Deferred(control),
        candidates={"fused": qsabench.Deferred(ours)},
        view=lambda y: y if isinstance(y, mx.array) else _engines(peers).to_mlx(y),
        flops=4 * HEADS * WIDTH * rows * shape.kept * RATIO,
    )


def _operands(*sizes: tuple[int, ...]) -> Callable[[], list[mx.array]]:
    @cache
    def draw() -> list[mx.array]:
        if reason := cuda.unsupported_device():
            raise qsabench.Skip(f"This comparison {reason}.")
        return [mx.random.normal(size).astype(mx.bfloat16) for size in sizes]

    return draw


def _ours(operation: str, *rest: object) -> Callable[..., qsabench.Candidate]:
    """The public call, as a model makes it."""
    function = getattr(fast, operation)
    return lambda *inputs: as_candidate(
        lambda *x: function(*x, *rest), fast.choose(operation, *inputs, *rest)
    )


@cache
def _engines(folder: str) -> Any:
    for package in ("torch", "triton", "tvm_ffi"):
        if not importlib.util.find_spec(package):
            raise qsabench.Skip(f"The peers need {package}, which is not installed.")
    if not folder:
        raise qsabench.InputError("Name a folder for the peers' sources with --set peers=FOLDER.")
    return importlib.import_module("_qsa_peers_torch").Engines(Path(folder))
