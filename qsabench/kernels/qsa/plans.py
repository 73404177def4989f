"""Checking and planning an operation once for each shape, although its position changes with every call.

A plan is a function of the operation's own arguments that has only to launch. It serves every call with the
same shapes, dtypes and settings whose position is ordinary: a Python int that keeps the rows within the
cache, and under `ORDINARY_TOKENS`. So a kernel must take all ordinary positions or none. A call at any
other position is checked and planned by itself.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.qsa.parts import Blocks

ORDINARY_TOKENS = 2**21

_PLANS_KEPT = 1024

Result = TypeVar("Result")
Plan = Callable[..., Result]

# Each plan, with the last position that it serves.
_PLANS: dict[Hashable, tuple[Plan[Any], int]] = {}


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedKernel(Kernel[..., Callable[..., Any]]):
    """`bind` gives a function for any arguments. `plan` gives a quicker one, for arguments like these."""

    plan: Callable[..., Plan[Any]]


class PlannedOperations:
    """Each operation, as a call of the plan that `make_plan(operation, *args)` returns.

    A plan must not keep the arrays. It is made again for another type of device, or when
    `depends_on(operation)` changes.
    """

    def __init__(
        self, make_plan: Callable[..., Plan[Any]], depends_on: Callable[[str], Hashable] = str
    ) -> None:
        planned = partial(_planned, make_plan, depends_on)
        self.norm_rotate: Plan[mx.array] = planned("norm_rotate", position_at=3)
        self.pool: Plan[mx.array] = planned("pool", position_at=4)
        self.scores: Plan[mx.array] = planned("scores", position_at=2)
        self.top_blocks: Plan[Blocks] = planned("top_blocks", position_at=2)
        self.select: Plan[Blocks] = planned("select", position_at=3)
        self.attend: Plan[mx.array] = planned("attend", position_at=5)


def run_once(make_plan: Callable[..., Plan[Result]], *args: Any, **options: Any) -> Result:
    """Plan for these arguments and run, with no checks."""
    return make_plan(*args, **options)(*args)


def clear_cache() -> None:
    """Drop every plan, so that the next calls check and plan again."""
    _PLANS.clear()


def _planned(
    make_plan: Callable[..., Plan[Any]],
    depends_on: Callable[[str], Hashable],
    operation: str,
    position_at: int,
) -> Plan[Any]:
    def call(*args: Any) -> Any:
        pos = args[position_at]
        if type(pos) is not int:
            return make_plan(operation, *args)(*args)
        parts: list[Hashable] = [(x.shape, x.dtype) if isinstance(x, mx.array) else x for x in args]
        parts[position_at] = call, mx.default_device().type, depends_on(operation)
        key = tuple(parts)
        known = _PLANS.get(key)
        if known and 0 <= pos <= known[1]:
            return known[0](*args)

        plan = make_plan(operation, *args)
        if 0 <= pos <= (last := _last_position(operation, *args)):
            # A growing cache never comes back to an old shape, so there is no order worth keeping.
            if len(_PLANS) >= _PLANS_KEPT:
                _PLANS.clear()
            _PLANS[key] = plan, last
        return plan(*args)

    return call


def _last_position(operation: str, q: mx.array, keys: Any, *_: object) -> int:
    return min(keys.shape[1], ORDINARY_TOKENS) - q.shape[0] if operation == "attend" else ORDINARY_TOKENS
