"""What an indexer is made of: its sizes, its weights, and the functions that do its arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.plain import Rotation
from qsabench.kernels.qsa.projection import Projection

# Each row's block ids, and which of them count.
Blocks = tuple[mx.array, mx.array]
# A back end's kernel for one operation. Its `bind` returns a function of the operation's own arguments.
OperationKernel = Kernel[..., Callable[..., Any]]


@dataclass(frozen=True, kw_only=True)
class Config:
    """An indexer's sizes, by default the real model's. It keeps `topk` blocks of `ratio` tokens a row.

    With `tf32`, float32 queries and block keys lose their low 13 bits before they are multiplied.
    """

    heads: int = 4
    head_dim: int = 128
    ratio: int = 4
    topk: int = 512
    tf32: bool = False

    def __post_init__(self) -> None:
        for name in ("heads", "head_dim", "ratio", "topk"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} should be at least 1, not {getattr(self, name)}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Weights:
    """An indexer's weights. The norms' are [head_dim], and in float32 they widen queries and block keys.

    `projection` has (heads + 1) * head_dim outputs. Only a caller who always supplies those needs none.
    """

    query_norm: mx.array
    key_norm: mx.array
    rotation: Rotation
    projection: Projection | None = None


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """The functions that do QSA's arithmetic. Each has the signature and meaning of the plain one.

    `select(queries, pooled, topk, pos, ratio)` is `top_blocks` of `scores` in one step, which need not hold
    all the scores. If it is given, it is used unless a call needs TF32 or its blocks in order of score.
    """

    norm_rotate: Callable[[mx.array, mx.array, Rotation, int], mx.array] = plain.norm_rotate
    pool: Callable[[mx.array, mx.array, Rotation, int, int], mx.array] = plain.pool
    scores: Callable[[mx.array, mx.array, int, int, bool], mx.array] = plain.scores
    top_blocks: Callable[[mx.array, int, int, int], Blocks] = plain.top_blocks
    attend: Callable[..., mx.array] = plain.attend
    select: Callable[[mx.array, mx.array, int, int, int], Blocks] | None = None


PLAIN = Kernels()


def check_call(x: mx.array, supplied: bool, config: Config, weights: Weights, cache_ratio: int) -> None:
    """Refuse a call whose parts do not fit, before it has touched the cache."""
    if x.ndim != 3 or x.shape[0] != 1 or x.shape[1] < 1:
        raise ValueError(f"the indexer takes one sequence of at least one row, [1, S, width], not {x.shape}")
    if x.dtype not in (mx.bfloat16, mx.float16, mx.float32):
        raise ValueError(f"the input should be bfloat16, float16 or float32, not {x.dtype}")
    if cache_ratio != config.ratio:
        raise ValueError(f"the cache has blocks of {cache_ratio} tokens, and the indexer of {config.ratio}")
    if not supplied and weights.projection is None:
        raise ValueError("the weights have no projection. Pass its outputs, with supplied=True")
    if not weights.query_norm.shape == weights.key_norm.shape == (config.head_dim,):
        raise ValueError(f"the norms' weights should both have shape ({config.head_dim},)")
    if weights.rotation.width > config.head_dim:
        raise ValueError(f"{weights.rotation.width} entries cannot be rotated in heads of {config.head_dim}")


def queries_and_keys(
    x: mx.array, supplied: bool, config: Config, weights: Weights
) -> tuple[mx.array, mx.array]:
    """Queries [S, H, D] before their norm, and raw keys [S, D], from [1, S, width]."""
    qk = (x if supplied or weights.projection is None else weights.projection(x))[0]
    split = config.heads * config.head_dim
    if qk.shape[1] != split + config.head_dim:
        raise ValueError(f"the projected rows should be {split + config.head_dim} wide, not {qk.shape[1]}")
    return qk[:, :split].reshape(-1, config.heads, config.head_dim), qk[:, split:]
