"""One block of a diffusion transformer, written over steps that a candidate can replace."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter

import mlx.core as mx

from qsabench.capture.preparation import OPERANDS, Preparation, attend, prepare
from qsabench.kernels.matmul.plain import Epilogue, Weight, arrays_of, each_array, silu_times
from qsabench.kernels.matmul.tiled import Product
from qsabench.kernels.norm.plain import modulated_norm

MODULATIONS = 6


@dataclass(frozen=True)
class BlockWeights:
    """`linears` has qkv, out, fc1 and fc2. The rows of qkv are all of q's heads, then k's, then v's."""

    linears: dict[str, Weight]
    norms: tuple[mx.array, ...]
    preparation: Preparation
    heads: tuple[int, ...]
    head_width: int
    scale: float
    causal: bool


@dataclass(frozen=True)
class BlockSteps:
    """`project(x, weight, sizes)` gives the product in parts of these widths."""

    norm: Callable[..., mx.array]
    project: Callable[[mx.array, Weight, Sequence[int]], Sequence[mx.array]]
    prepare: Callable[..., Sequence[mx.array]]
    swiglu: Callable[..., mx.array]
    gated_residual: Callable[..., mx.array]


def forward(
    steps: BlockSteps, weights: BlockWeights, x: mx.array, modulation: mx.array, index: mx.array
) -> mx.array:
    """x is [tokens, width]. `modulation` has a scale, shift and gate for the attention, then for the MLP.

    Each of the six is a table, in which `index` gives each token's row.
    """
    linears, eps, tokens = weights.linears, weights.preparation.eps, x.shape[0]
    # Splits are views, where indexing by an integer would copy.
    tables = mx.split(modulation.reshape(-1, x.shape[1]), MODULATIONS)

    scale, shift, gate = tables[:3]
    normed = steps.norm(x, weights.norms[0], scale, shift, eps, index=index)
    parts = steps.project(normed, linears["qkv"], [count * weights.head_width for count in weights.heads])
    q, k, v = steps.prepare(*(y.reshape(tokens, -1, weights.head_width) for y in parts), weights.preparation)
    attended = attend(q, k, v, weights.scale, weights.causal).swapaxes(1, 2).reshape(tokens, -1)
    x = steps.gated_residual(attended, linears["out"], gate, x, index=index)

    scale, shift, gate = tables[3:]
    normed = steps.norm(x, weights.norms[1], scale, shift, eps, index=index)
    return steps.gated_residual(steps.swiglu(normed, linears["fc1"]), linears["fc2"], gate, x, index=index)


def unfused(product: Product, apart: bool = False) -> BlockSteps:
    """MLX's own operations around a matmul.

    With `apart`, q, k, v, the gates and the values each have their own product, and so are contiguous.
    """
    project = partial(_apart if apart else _together, product)

    def swiglu(x: mx.array, weight: Weight) -> mx.array:
        return silu_times(*project(x, weight, 2 * [arrays_of(weight)[0].shape[0] // 2]))

    return BlockSteps(
        norm=modulated_norm,
        project=project,
        prepare=lambda q, k, v, how: [prepare(*each, how) for each in zip(OPERANDS, (q, k, v), strict=True)],
        swiglu=swiglu,
        gated_residual=lambda x, weight, *operands, index: Epilogue.RESIDUAL.apply(
            product(x, weight), *operands, index=index
        ),
    )


def _together(product: Product, x: mx.array, weight: Weight, sizes: Sequence[int]) -> Sequence[mx.array]:
    return list(mx.split(product(x, weight), list(itertools.accumulate(sizes[:-1])), axis=1))


def _apart(product: Product, x: mx.array, weight: Weight, sizes: Sequence[int]) -> Sequence[mx.array]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [product(x, each_array(itemgetter(slice(*rows)), weight)) for rows in bounds]
