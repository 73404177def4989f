"""Launching attend_row.cu or attend.cu, and combine.cu."""

from dataclasses import dataclass

import mlx.core as mx

from qsabench.kernels.matmul.cuda_plan import ARCHITECTURE
from qsabench.kernels.qsa.cuda.launch import (
    MOST_KEPT,
    TILE,
    Launcher,
    Output,
    architecture,
    launcher,
    multiprocessors,
    program,
)
from qsabench.kernels.qsa.cuda.replay import replayed
from qsabench.kernels.qsa.plans import Plan
from qsabench.kernels.source import ceil_div

WIDTH = 256
RATIO = 4
# The bitmap of blocks must fit in shared memory.
MOST_TOKENS = 2**21
# Up to this many rows, listing a union takes longer than reading the shared blocks again.
FEW_ROWS = 32

_TILE_BYTES = TILE * WIDTH * 2
_COMBINE_THREADS = 128
_PARTS_PER_THREAD = 5


@dataclass(frozen=True, kw_only=True)
class AttentionKernel:
    """A kernel's sizes: `rows` for a block of threads, and `resident` blocks on an H100's multiprocessor."""

    file: str
    rows: int
    threads: int
    shared_bytes: int
    resident: int


ROW = AttentionKernel(
    file="attend_row.cu",
    rows=1,
    threads=128,
    shared_bytes=2 * _TILE_BYTES + 32 * 128 + 4 * (MOST_KEPT + 128),
    resident=2,
)
UNION = AttentionKernel(
    file="attend.cu",
    rows=8,
    threads=384,
    shared_bytes=6 * _TILE_BYTES + 4 * (8 * (MOST_KEPT + 8) + 8 * MOST_KEPT + TILE // RATIO) + 64 + 4 * 16,
    resident=1,
)


def plan_attend(
    q: mx.array, keys: mx.array, values: mx.array, ids: mx.array, *_: object, splits: int | None = None
) -> Plan[mx.array]:
    """Plan attention. `splits` overrides the number of blocks of threads that share a selection."""
    (rows, heads, _width), key_heads, kept = q.shape, keys.shape[0], ids.shape[1]
    kernel = UNION if rows > FEW_ROWS and architecture() == ARCHITECTURE else ROW
    row_blocks = ceil_div(rows, kernel.rows)
    side_by_side = kernel.resident * multiprocessors() // (row_blocks * key_heads)
    splits = splits or max(min(side_by_side, ceil_div((kept + 1) * RATIO, TILE)), 1)
    whole: list[Output] = [(q.shape, q.dtype)]
    parts: list[Output] = [((rows * heads, splits, width), mx.float32) for width in (WIDTH, 2)]
    macros: dict[str, str | int] = {
        "SPLIT": splits > 1,
        "MOST_KEPT": MOST_KEPT,
        "MOST_TOKENS": MOST_TOKENS,
        "SHARED_BYTES": kernel.shared_bytes,
        "EACH_KEY_HEAD(apply)": " ".join(f"apply({head})" for head in range(key_heads)),
    }
    launch = launcher(
        program("attention.cuh", "one_row.cuh", kernel.file, dtype=q.dtype, **macros),
        parts if splits > 1 else whole,
        (row_blocks, key_heads, splits),
        kernel.threads,
        kernel.shared_bytes,
    )
    combine = _combiner(whole, rows * heads, splits) if splits > 1 else None

    @replayed
    def attend(pos: mx.array, scale: float, *arrays: mx.array) -> mx.array:
        q, keys, values, ids, valid = arrays
        outputs = launch(
            inputs=[pos, q, ids, valid, *mx.split(keys, key_heads), *mx.split(values, key_heads)],
            scalars=[rows, heads // key_heads, kept, scale],
        )
        return (combine(inputs=outputs) if combine else outputs)[0]

    return lambda q, keys, values, ids, valid, pos, _, scale: attend(
        pos, float(scale), q, keys, values, ids, valid
    )


def _combiner(whole: list[Output], vectors: int, splits: int) -> Launcher:
    sharers = 1 << (ceil_div(splits, _PARTS_PER_THREAD) - 1).bit_length()
    threads = min(WIDTH // 4 * sharers, _COMBINE_THREADS)
    return launcher(
        program("combine.cu", dtype=whole[0][1], OWN=_PARTS_PER_THREAD),
        whole,
        (vectors * WIDTH // 4 * sharers // threads, 1, 1),
        threads,
        scalars=[splits, sharers],
    )
