"""QSA's selection: scoring every block for every row, and keeping the best."""

import importlib
import math
from functools import cache, partial
from typing import Any

import mlx.core as mx
import numpy as np

import qsabench
from qsabench.kernels.qsa import Config, Lane, Routing, Selection, fast, plain, select, stock
from qsabench.kernels.qsa.parts import Blocks
from qsabench.suites.qsa_shapes import RATIO, Shape, as_candidate, grid, require_memory, working_dtype
from qsabench.suites.qsa_view import near_the_cut, settled_blocks

HEADS, WIDTH = Config().heads, Config().head_dim
# On an H100 the hungriest side holds 47 bytes for each row and block.
_PEAK_BYTES_PER_SCORE = 50
_ONE_ROW: tuple[Lane, ...] = ("flash", "decode_tokens", "dense")
_MANY_ROWS: tuple[Lane, ...] = ("flash_prefill", "gather_rows", "dense")


def _cases(backend: str) -> list[dict[str, int | str]]:
    """torch needs tensors among the inputs, so it has cases of its own and the others never import it."""
    peers: list[dict[str, str]] = [{}, {"peer": "torch"}] if backend == "cuda" else [{}]
    return [{**point, **peer} for peer in peers for point in grid(backend)]


@qsabench.benchmark("qsa-select", cases=_cases)
def qsa_select(
    backend: str, rows: int, context: int, topk: int | None = None, peer: str | None = None
) -> qsabench.Case:
    """From ready queries and block keys to each row's blocks."""
    shape = Shape.checked(backend, rows, context, topk)
    if peer not in (None, "torch"):
        raise qsabench.InputError(f"peer should be torch, not {peer!r}.")

    @cache
    def operands() -> tuple[mx.array, mx.array]:
        sizes = ((rows, HEADS, WIDTH), (shape.blocks, WIDTH))
        queries, pooled = (mx.random.normal(size).astype(working_dtype(backend)) for size in sizes)
        return queries, pooled

    def inputs() -> list[Any]:
        require_memory(_PEAK_BYTES_PER_SCORE * rows * shape.blocks)
        return [*operands(), operands()[1].astype(mx.float32), *(map(_tensor, operands()) if peer else ())]

    undecided = cache(lambda: near_the_cut(*operands(), shape))
    return qsabench.Case(
        inputs=inputs,
        control=_stock(shape),
        candidates={
            "torch": qsabench.Candidate(partial(_by_torch, shape), implementation="torch.mm, torch.topk")
        }
        if peer
        else _candidates(shape),
        view=lambda output: settled_blocks(output, undecided(), shape),
        flops=2 * rows * HEADS * WIDTH * shape.blocks,
        bytes=working_dtype(backend).size * WIDTH * (rows * HEADS + shape.blocks) + 5 * rows * shape.kept,
    )


def _stock(shape: Shape) -> qsabench.Fastest:
    eager = partial(stock.select, topk=shape.topk, pos=shape.pos, ratio=RATIO)
    compiled, label = mx.compile(eager), "float32 matmul, fused head sum, mx.argpartition"
    return qsabench.Fastest(
        {
            label: lambda queries, _, mirror, *__: eager(queries, mirror),
            f"{label}, under mx.compile": lambda queries, _, mirror, *__: compiled(queries, mirror),
        }
    )


def _candidates(shape: Shape) -> dict[str, qsabench.Candidate | qsabench.Deferred]:
    lanes = _ONE_ROW if shape.rows == 1 else _MANY_ROWS
    label = "plain operator: two stable sorts, then the lane's layout"
    return {
        **{lane: qsabench.Candidate(partial(_by_lane, lane, shape), implementation=label) for lane in lanes},
        "compiled": qsabench.Deferred(partial(_compiled, shape)),
        "fused": qsabench.Deferred(partial(_fused, shape)),
    }


def _by_lane(lane: Lane, shape: Shape, queries: mx.array, pooled: mx.array, _: mx.array) -> Selection:
    routing = Routing(
        large=lane == "flash_prefill",
        flash=lane == "flash",
        decode=lane == "decode_tokens",
        gather=lane == "gather_rows",
        minimum=0,
        maximum=shape.rows,
    )
    return select(queries, pooled, shape.pos, Config(topk=shape.topk), routing)


def _compiled(shape: Shape, *_: mx.array) -> qsabench.Candidate:
    """The selecting part of `CompiledIndexer`'s graph, in which the position is an input."""

    @mx.compile
    def graph(queries: mx.array, pooled: mx.array, pos: mx.array) -> Blocks:
        return plain.top_blocks(plain.scores(queries, pooled, pos, RATIO), shape.topk, pos, RATIO)

    return qsabench.Candidate(
        lambda queries, pooled, _: graph(queries, pooled, mx.array(shape.pos)),
        implementation="plain operator under mx.compile",
    )


def _fused(shape: Shape, queries: mx.array, pooled: mx.array, _: mx.array) -> qsabench.Candidate:
    rest = (shape.topk, shape.pos, RATIO)
    choice = fast.choose("select", queries, pooled, *rest)
    return as_candidate(lambda queries, pooled, _: choice.function(queries, pooled, *rest), choice)


def _torch() -> Any:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise qsabench.Skip("torch is not installed.") from None
    if not torch.cuda.is_available():
        raise qsabench.Skip("torch has no CUDA device.")
    return torch


def _tensor(x: mx.array) -> Any:
    torch = _torch()
    return torch.from_numpy(np.array(x.astype(mx.float32))).to("cuda", torch.bfloat16)


def _by_torch(shape: Shape, *inputs: Any) -> tuple[Any, Any]:
    """The product is kept in float32. It leaves out the tie term, which `topk` could not honour."""
    torch, (queries, pooled) = importlib.import_module("torch"), inputs[-2:]
    dots = torch.mm(queries.view(-1, WIDTH), pooled.T, out_dtype=torch.float32)
    # A positive scale changes no order, and only the newest blocks can be hidden.
    scores = dots.relu_().view(shape.rows, HEADS, -1).sum(1)
    complete = torch.arange(shape.pos + 1, shape.context + 1, device="cuda")[:, None] // RATIO
    if (seen := (shape.pos + 1) // RATIO) < shape.blocks:
        scores[:, seen:].masked_fill_(torch.arange(seen, shape.blocks, device="cuda") >= complete, -math.inf)
    ids = scores.topk(shape.kept, sorted=False).indices
    return ids, ids < complete
