"""QSA's fast kernels on Apple GPUs, with the signatures of plain.py.

Each raises ValueError for arguments that `unsupported` refuses. Ask `probe` before trusting one on a Mac.

The products fill their matrices through `thread_elements()`. Apple does not specify which lane holds which
element, so the kernels and the emulation assume the layout that MLX's own matmul assumes, and the probe fails
on a GPU that has another. No kernel has more than 256 threads or 9 KiB of threadgroup memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.metal import attention, limits, probes, rotate, selection
from qsabench.kernels.qsa.parts import OperationKernel
from qsabench.kernels.qsa.plans import Plan, known, on_kernel

_PLANS: dict[str, Callable[..., Plan[Any]]] = {
    "norm_rotate": rotate.plan_norm_rotate,
    "pool": rotate.plan_pool,
    "scores": selection.plan_scores,
    "top_blocks": selection.plan_top_blocks,
    "select": selection.plan_select,
    "attend": attention.plan_attend,
}


def unsupported(operation: str, *args: Any) -> str | None:
    """Why no Mac can run this operation on these arguments, if none can."""
    return cast(str | None, getattr(limits, known(operation))(*args))


def probe(operation: str, *args: Any) -> str | None:
    """Why this operation fails on a small input like these arguments, if it does."""
    return unsupported(operation, *args) or getattr(probes, operation)(*args)


BY_OPERATION: dict[str, OperationKernel] = {
    name: Kernel(
        backend="metal",
        label="Metal kernel",
        unsupported=partial(unsupported, name),
        probe=partial(probe, name),
        bind=plan,
    )
    for name, plan in _PLANS.items()
}

norm_rotate = on_kernel(plain.norm_rotate, BY_OPERATION)
pool = on_kernel(plain.pool, BY_OPERATION)
scores = on_kernel(plain.scores, BY_OPERATION)
top_blocks = on_kernel(plain.top_blocks, BY_OPERATION)
select = on_kernel(plain.select, BY_OPERATION)
attend = on_kernel(plain.attend, BY_OPERATION)
