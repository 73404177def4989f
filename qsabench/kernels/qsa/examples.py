"""Small arguments for each operation of QSA, with the real model's heads, which every kernel takes."""

from typing import Any

import mlx.core as mx

from qsabench.kernels.probe import noise
from qsabench.kernels.qsa import plain

_ROWS, _BLOCKS, _RATIO, _TOPK = 5, 43, 4, 16
_TOKENS = _BLOCKS * _RATIO
_POS = _TOKENS - _ROWS


def arguments(operation: str) -> tuple[Any, ...]:
    """The arguments of one call of the function of this name in `fast`."""
    queries, pooled = noise((_ROWS, 4, 128), mx.bfloat16, 0), noise((_BLOCKS, 128), mx.bfloat16, 1)
    weight, rotation = noise((128,), mx.bfloat16, 2), plain.Rotation.from_base(1e7, 64)
    scores = plain.scores(queries, pooled, _POS, _RATIO)
    q = noise((_ROWS, 24, 256), mx.bfloat16, 3)
    keys, values = (noise((2, _TOKENS, 256), mx.bfloat16, seed) for seed in (4, 5))
    ids, valid = plain.top_blocks(scores, _TOPK, _POS, _RATIO)
    return {
        "norm_rotate": (queries, weight, rotation, _POS),
        "pool": (noise((_ROWS * _RATIO, 128), mx.bfloat16, 6), weight, rotation, _RATIO, 3),
        "scores": (queries, pooled, _POS, _RATIO),
        "top_blocks": (scores, _TOPK, _POS, _RATIO),
        "select": (queries, pooled, _TOPK, _POS, _RATIO),
        "attend": (q, keys, values, ids, valid, _POS, _RATIO, 256**-0.5),
    }[operation]
