"""QSA's operations on the best kernels that this machine has for the arguments, or else in plain MLX."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from qsabench.kernels.dispatch import Choice
from qsabench.kernels.qsa import cuda, metal, plain
from qsabench.kernels.qsa.parts import Kernels, OperationKernel
from qsabench.kernels.qsa.plans import OPERATORS as OPERATORS
from qsabench.kernels.qsa.plans import Plan, known, on_best_kernel

norm_rotate = on_best_kernel(plain.norm_rotate)
pool = on_best_kernel(plain.pool)
scores = on_best_kernel(plain.scores)
top_blocks = on_best_kernel(plain.top_blocks)
select = on_best_kernel(plain.select)
attend = on_best_kernel(plain.attend)

# For `Indexer` and `Attention`.
KERNELS = Kernels(
    norm_rotate=norm_rotate, pool=pool, scores=scores, top_blocks=top_blocks, select=select, attend=attend
)


def choose(operation: str, *args: Any) -> Choice[Plan[Any]]:
    """What the function of this name runs for these arguments. The choice's function takes others too."""
    return replace(OPERATORS[known(operation)].choose(*args), function=getattr(KERNELS, operation))


def register(kernels: Mapping[str, OperationKernel]) -> None:
    """Add a back end's kernels, by the name of their operation. It need not have all of them."""
    for operation, kernel in kernels.items():
        OPERATORS[known(operation)].register(kernel)


register(cuda.BY_OPERATION)
register(metal.BY_OPERATION)
