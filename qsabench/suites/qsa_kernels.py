"""The indexer's kernels one at a time, each against its plain definition."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa import Config, Rotation, fast, plain
from qsabench.suites.qsa_shapes import RATIO, Shape, as_candidate, grid, working_dtype

HEADS, WIDTH = Config().heads, Config().head_dim
KERNELS = ("norm_rotate", "pool", "scores", "top_blocks")


def _cases(backend: str) -> list[dict[str, int | str]]:
    """The fewest and the most rows, at the longest context."""
    points = grid(backend)
    ends = ({**points[-1], "rows": points[0]["rows"]}, points[-1])
    return [{"kernel": kernel, **point} for kernel in KERNELS for point in ends]


@qsabench.benchmark("qsa-kernels", cases=_cases)
def qsa_kernels(backend: str, kernel: str, rows: int, context: int, topk: int | None = None) -> qsabench.Case:
    """`bytes` counts what must move: each input and output once."""
    shape, dtype = Shape.checked(backend, rows, context, topk), working_dtype(backend)
    if kernel not in KERNELS:
        raise qsabench.InputError(f"kernel should be one of {', '.join(KERNELS)}, not {kernel!r}.")
    rotation, new_blocks = Rotation.from_base(1e7, WIDTH // 2), ceil_div(rows, RATIO)
    queries, vector_bytes = (rows, HEADS, WIDTH), WIDTH * dtype.size
    rest: tuple[Any, ...]
    sizes: list[tuple[int, ...]]
    if kernel == "norm_rotate":
        sizes, rest = [queries, (WIDTH,)], (rotation, shape.pos)
        moved = 2 * rows * HEADS * vector_bytes
    elif kernel == "pool":
        sizes, rest = [(new_blocks * RATIO, WIDTH), (WIDTH,)], (rotation, RATIO, shape.pos // RATIO)
        moved = (RATIO + 1) * new_blocks * vector_bytes
    elif kernel == "scores":
        sizes, rest = [queries, (shape.blocks, WIDTH)], (shape.pos, RATIO)
        moved = (rows * HEADS + shape.blocks) * vector_bytes + 4 * rows * shape.blocks
    else:
        sizes, rest, dtype = [(rows, shape.blocks)], (shape.topk, shape.pos, RATIO), mx.float32
        moved = rows * (4 * shape.blocks + 5 * shape.kept)

    def fused(*inputs: mx.array) -> qsabench.Candidate:
        choice = fast.choose(kernel, *inputs, *rest)
        candidate = as_candidate(lambda *arrays: choice.function(*arrays, *rest), choice)
        return replace(candidate, same_as_control=choice.reason is not None)

    definition = getattr(plain, kernel)
    return qsabench.Case(
        inputs=lambda: [mx.random.normal(size).astype(dtype) for size in sizes],
        control=qsabench.Candidate(lambda *arrays: definition(*arrays, *rest), implementation="plain MLX"),
        candidates={"fused": qsabench.Deferred(fused)},
        flops=2 * rows * HEADS * WIDTH * shape.blocks if kernel == "scores" else None,
        bytes=moved,
    )
