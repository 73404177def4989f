"""`--patch accelerate`: each linear layer takes its quickest form, and computes the same."""

import mlx.nn as nn

from qsabench import kernels


def patch(model: nn.Module) -> None:
    kernels.accelerate(model)
