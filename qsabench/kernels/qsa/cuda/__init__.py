"""QSA's kernels on NVIDIA GPUs, with the signatures and the meaning of plain.py's functions.

Each raises ValueError for arguments that `unsupported` refuses. Those in `PORTABLE` need compute
capability 8.0 or later, and the others need Hopper. They have run only on an H100.

Selection is scores.cu and then top.cu, for each chunk of rows. MLX frees a graph's temporaries only when the
graph ends, so the chunks share one workspace, and each launch takes an output of the one before to keep them
in order. Eight rows are interleaved there, so that a warp's stores are contiguous. Scores are stored as
streaming data, since most are never read. The result is held twice when there are several chunks.

Attention is attend.cu for over 32 rows on Hopper, and otherwise attend_row.cu. While multiprocessors would be
idle, up to 33 blocks of threads share a list, and combine.cu joins their partial softmaxes.

No kernel uses clusters: matmul/wgmma.cu says why.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import mlx.core as mx

from qsabench.kernels import cuda_device
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.cuda import attention, limits, rotate, selection
from qsabench.kernels.qsa.cuda.probes import PORTABLE
from qsabench.kernels.qsa.parts import OperationKernel
from qsabench.kernels.qsa.plans import Plan, known, on_kernel
from qsabench.machine.backend import active_backend

_PLANS: dict[str, Callable[..., Plan[Any]]] = {
    "norm_rotate": rotate.plan_norm_rotate,
    "pool": rotate.plan_pool,
    "scores": selection.plan_scores,
    "top_blocks": selection.plan_top_blocks,
    "select": selection.plan_select,
    "attend": attention.plan_attend,
}


def unsupported(operation: str, *args: object) -> str | None:
    """Why the function of this name cannot run here on these arguments, if it cannot."""
    reason: str | None = getattr(limits, known(operation))(*args)
    return reason or unsupported_device(operation)


def unsupported_device(operation: str | None = None) -> str | None:
    """Why MLX's default device cannot run this operation, or by default all of them, if it cannot."""
    return _unsupported_device(operation in PORTABLE, active_backend(), repr(mx.default_device()))


@cache
def _unsupported_device(portable: bool, *_identity: str) -> str | None:
    """The device's refusal, kept because asking takes longer than a decoding step's kernels."""
    return cuda_device.ampere_unavailable() if portable else cuda_device.hopper_unavailable()


BY_OPERATION: dict[str, OperationKernel] = {
    name: Kernel(
        backend="cuda",
        label="CUDA kernel",
        unsupported=partial(unsupported, name),
        probe=PORTABLE.get(name),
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
