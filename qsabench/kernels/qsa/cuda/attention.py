"""Launching attend_row.cu or attend.cu, and combine.cu."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.matmul.cuda_plan import ARCHITECTURE
from qsabench.kernels.qsa.cuda.launch import (
    MOST_KEPT,
    TILE,
    Launcher,
    architecture,
    launcher,
    multiprocessors,
    program,
)
from qsabench.kernels.qsa.cuda.replay import on_device, replayed
from qsabench.kernels.qsa.plans import Plan
from qsabench.kernels.source import BODY_MARKER

WIDTH = 256
RATIO = 4
# The bitmap of blocks must fit in shared memory.
MOST_TOKENS = 2**21
# Up to this many rows, listing a union takes longer than reading the shared blocks again.
FEW_ROWS = 32

_TILE_BYTES = TILE * WIDTH * 2
_ROW_THREADS, _ROW_SHARED_BYTES = 128, 2 * _TILE_BYTES + 32 * 128 + 4 * (MOST_KEPT + 128)
_UNION_ROWS, _UNION_THREADS = 8, 384
_UNION_SHARED_BYTES = (
    6 * _TILE_BYTES + 4 * (8 * (MOST_KEPT + 8) + 8 * MOST_KEPT + TILE // RATIO) + 64 + 4 * 16
)
_COMBINE_THREADS = 128
_PARTS_PER_THREAD = 5
# A head's sums and two statistics, in whole sectors of memory.
_PART_FLOATS = WIDTH + 8

_HEADERS = ("attention.cuh", "one_row.cuh")
_MACROS = {"MOST_KEPT": MOST_KEPT, "PART_FLOATS": _PART_FLOATS}
_INPUTS = ("pos", "scale", "q", "ids", "valid", "keys", "values")

# A function of the arrays that `_INPUTS` names.
_Attention = Callable[..., list[mx.array]]


def plan_attend(
    q: mx.array, keys: mx.array, values: mx.array, ids: mx.array, *_: object, splits: int | None = None
) -> Plan[mx.array]:
    """Plan attention. `splits` overrides the number of blocks of threads that share a selection."""
    rows, key_heads, kept = q.shape[0], keys.shape[0], ids.shape[1]
    by_union = rows > FEW_ROWS and architecture() == ARCHITECTURE
    # A multiprocessor holds one block of the union's kernel, or two of the row's.
    row_blocks, resident = (ceil_div(rows, _UNION_ROWS), 1) if by_union else (rows, 2)
    side_by_side = resident * multiprocessors() // (row_blocks * key_heads)
    splits = splits or max(min(side_by_side, ceil_div((kept + 1) * RATIO, TILE)), 1)
    blocks = (row_blocks, key_heads, splits)
    launch = _by_union(q, kept, blocks) if by_union else _by_row(q, blocks)

    @replayed
    def attend(pos: mx.array, scale: float, *arrays: mx.array) -> mx.array:
        return launch(pos, on_device(scale), *arrays)[0]

    return lambda q, keys, values, ids, valid, pos, _, scale: attend(
        pos, float(scale), q, ids, valid, keys, values
    )


def _by_row(q: mx.array, blocks: tuple[int, int, int]) -> _Attention:
    """It leaves parts even when there is only one, because each form would be compiled in every process."""
    (rows, key_heads, splits), heads = blocks, q.shape[1]
    macros = _MACROS | {"SPLIT": True, "GROUP": heads // key_heads, "SHARED_BYTES": _ROW_SHARED_BYTES}
    row = program(*_HEADERS, "attend_row.cu", dtype=q.dtype, **macros)
    header, body = row.source.split(BODY_MARKER)
    kernel: Any = mx.fast.cuda_kernel(
        row.name,
        _INPUTS,
        ["parts"],
        body,
        header,
        ensure_row_contiguous=False,
        shared_memory=_ROW_SHARED_BYTES,
    )
    launch = partial(
        kernel,
        output_shapes=[(rows * heads, splits, _PART_FLOATS)],
        output_dtypes=[mx.float32],
        grid=(rows * _ROW_THREADS, key_heads, splits),
        threadgroup=(_ROW_THREADS, 1, 1),
    )
    combine = _combiner(q, splits)
    return lambda *inputs: combine(inputs=launch(inputs=inputs))


def _by_union(q: mx.array, kept: int, blocks: tuple[int, int, int]) -> _Attention:
    (rows, heads, _), (_, key_heads, splits) = q.shape, blocks
    macros = _MACROS | {
        "SPLIT": splits > 1,
        "MOST_TOKENS": MOST_TOKENS,
        "SHARED_BYTES": _UNION_SHARED_BYTES,
        "EACH_KEY_HEAD(apply)": " ".join(f"apply({head})" for head in range(key_heads)),
    }
    launch = launcher(
        program(*_HEADERS, "attend.cu", dtype=q.dtype, **macros),
        [((rows * heads, splits, _PART_FLOATS), mx.float32) if splits > 1 else (q.shape, q.dtype)],
        blocks,
        _UNION_THREADS,
        _UNION_SHARED_BYTES,
        scalars=[rows, heads // key_heads, kept],
    )
    combine = _combiner(q, splits) if splits > 1 else None

    def attend(*inputs: mx.array) -> list[mx.array]:
        *rest, keys, values = inputs
        outputs = launch(inputs=[*rest, *mx.split(keys, key_heads), *mx.split(values, key_heads)])
        return combine(inputs=outputs) if combine else outputs

    return attend


def _combiner(q: mx.array, splits: int) -> Launcher:
    sharers = 1 << (ceil_div(splits, _PARTS_PER_THREAD) - 1).bit_length()
    threads = min(WIDTH // 4 * sharers, _COMBINE_THREADS)
    return launcher(
        program("combine.cu", dtype=q.dtype, OWN=_PARTS_PER_THREAD, PART_FLOATS=_PART_FLOATS),
        [(q.shape, q.dtype)],
        (q.size // 4 * sharers // threads, 1, 1),
        threads,
        scalars=[splits, sharers],
    )
