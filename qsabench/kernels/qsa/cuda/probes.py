"""The operations that also run on cards where they were never tested, each with its probe."""

from collections.abc import Callable
from functools import partial

from qsabench.kernels.qsa import probes
from qsabench.kernels.qsa.cuda import attention, rotate, selection
from qsabench.kernels.qsa.cuda.launch import MOST_KEPT, TILE
from qsabench.kernels.qsa.plans import run_once

# More than top.cu picks from in one round.
_BLOCKS = 8 * MOST_KEPT + 43
_TOP_BLOCKS = partial(run_once, selection.plan_top_blocks)

PORTABLE: dict[str, Callable[..., str | None]] = {
    "norm_rotate": partial(probes.norm_rotate, partial(run_once, rotate.plan_norm_rotate)),
    "pool": partial(probes.pool, partial(run_once, rotate.plan_pool)),
    # One program serves all arguments.
    "top_blocks": lambda *_: probes.top_blocks(_TOP_BLOCKS, MOST_KEPT, 4, _BLOCKS),
    "attend": partial(probes.attend, partial(run_once, attention.plan_attend), TILE),
}
