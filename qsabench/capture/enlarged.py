"""`sample-large`: the real values of `sample`, repeated to a size at which a GPU's kernels matter.

On a large GPU it has the shapes of `synthetic-h3`, and it always has that capture's norms and RoPE.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.capture import synthetic
from qsabench.capture.layout import OPERANDS, TABLES, with_tokens
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import LazyTensor

NAME = "sample-large"
_HEAD_WIDTH = 128


@dataclass(frozen=True)
class BlockSize:
    """The block's sizes on a device with at least `memory` usable bytes.

    The matmul kernels step through K by 128, 256 or 512, and list only the steps that divide it. The first
    two divide `width` and all three divide `hidden`, so `mpp` has the same trials as on `sample`.
    """

    memory: float
    tokens: int
    heads: int
    width: int
    hidden: int


SIZES = (
    BlockSize(12e9, tokens=4181, heads=56, width=5376, hidden=14336),
    BlockSize(4e9, tokens=2048, heads=32, width=2816, hidden=7168),
    BlockSize(0, tokens=1024, heads=16, width=1280, hidden=3584),
)


def size_for(memory: float | None) -> BlockSize:
    """The largest that suits this much usable memory. None stands for any amount."""
    return next(size for size in SIZES if memory is None or memory >= size.memory)


def tensors(sample: Mapping[str, LazyTensor], size: BlockSize) -> dict[str, LazyTensor]:
    widths = {"qkv": size.width, "out": size.heads * _HEAD_WIDTH, "fc1": size.width, "fc2": size.hidden}
    shapes: dict[str, tuple[int, ...]] = {name: (size.tokens, width) for name, width in widths.items()}
    shapes |= dict.fromkeys(OPERANDS, (size.tokens, size.heads, _HEAD_WIDTH))
    made = {
        name: LazyTensor(shape, sample[name].dtype, partial(_repeated, sample[name], shape))
        for name, shape in shapes.items()
    }
    seeded = synthetic.tensors()
    for name in TABLES:
        shape = (size.tokens, seeded[name].shape[1])
        made[name] = LazyTensor(shape, seeded[name].dtype, partial(_repeated, seeded[name], shape))
    return made | {name: seeded[name] for name in ("q_norm", "k_norm")}


def recipe(sample: Recipe) -> Recipe:
    return synthetic.RECIPE.changed({"origin": sample.origin, "model": sample.model})


def description(size: BlockSize) -> str:
    """What is real and what is not, for the result."""
    return (
        "Only the activations' values are real. They are repeated to a size that suits this device's memory: "
        f"{size.tokens:,} tokens, {size.heads} heads of {_HEAD_WIDTH}, and layers {size.width:,} and "
        f"{size.hidden:,} wide. The q/k norm, RoPE and unmasked attention are synthetic. "
        "--capture sample runs the model's own block."
    )


def _repeated(source: LazyTensor, shape: tuple[int, ...]) -> mx.array:
    """Each token's values repeated to fill a row of `shape`, and then the tokens."""
    rows = source.load().reshape(source.shape[0], -1)
    width = math.prod(shape[1:])
    wide = mx.tile(rows, (1, ceil_div(width, rows.shape[1])))[:, :width]
    return with_tokens(wide, shape[0]).reshape(shape)
