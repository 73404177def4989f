"""The modulated norm as one call, for use in a model."""

from functools import partial

import mlx.core as mx

from qsabench.kernels.dispatch import Choice, Operator
from qsabench.kernels.norm import cuda, metal, plain
from qsabench.kernels.norm.launch import Norm
from qsabench.kernels.probe import noise


def _example(_kernel: object) -> tuple[mx.array | float, ...]:
    shapes = [(5, 1096), (1096,), (1096,), (1096,)]
    return *(noise(shape, mx.bfloat16, seed) for seed, shape in enumerate(shapes)), 1e-5


def _plain(x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float, /) -> Choice[Norm]:
    return Choice(partial(plain.modulated_norm, eps=eps), "plain MLX")


MODULATED_NORM: Operator[[mx.array, mx.array, mx.array, mx.array, float], Norm] = Operator(
    "modulated_norm", _plain, _example
)
MODULATED_NORM.register(cuda.KERNEL, metal.KERNEL)

# What `modulated_norm` runs for these arguments. It is chosen once for their shapes and dtypes.
choose = MODULATED_NORM.once_per_shape(MODULATED_NORM.choose)


def modulated_norm(
    x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float = 1e-5
) -> mx.array:
    """rms_norm(x, weight) * (1 + scale) + shift, in one pass, or in plain MLX where no kernel can run."""
    return choose(x, weight, scale, shift, eps).function(x, weight, scale, shift)
