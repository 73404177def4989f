"""`--patch int8`: each linear layer has 8-bit weights and activations."""

import mlx.nn as nn

from qsabench import kernels


def patch(model: nn.Module) -> None:
    kernels.accelerate(model, int8=True)
