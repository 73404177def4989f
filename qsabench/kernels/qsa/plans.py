"""Binding an operation of QSA once for each shape, although its position changes with every call.

A plan is the function that a kernel's `bind` gives: it takes the operation's own arguments, and has only to
launch. It serves every call with the same shapes, dtypes and settings whose position is ordinary: a Python
int that keeps the rows within the cache, and under `ORDINARY_TOKENS`. So a kernel must take all ordinary
positions or none. A call at any other position is checked and planned by itself.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import partial, wraps
from typing import Any, TypeVar, cast

from qsabench.kernels.dispatch import Choice, Operator, outline_of
from qsabench.kernels.qsa import examples, plain
from qsabench.kernels.qsa.parts import OperationKernel

ORDINARY_TOKENS = 2**21

Result = TypeVar("Result")
Plan = Callable[..., Result]
_Definition = TypeVar("_Definition", bound=Callable[..., Any])


def _operator(operation: str) -> Operator[..., Plan[Any]]:
    fallback: Choice[Plan[Any]] = Choice(getattr(plain, operation), "plain MLX")
    return Operator(f"qsa.{operation}", lambda *_: fallback, lambda _: examples.arguments(operation))


OPERATIONS = ("norm_rotate", "pool", "scores", "top_blocks", "select", "attend")
OPERATORS = {operation: _operator(operation) for operation in OPERATIONS}


def known(operation: str) -> str:
    """`operation`, if that is the name of one."""
    if operation not in OPERATIONS:
        raise ValueError(f"the operation should be one of {', '.join(OPERATIONS)}, not {operation!r}")
    return operation


def on_best_kernel(definition: _Definition) -> _Definition:
    """A function of plain.py, run by the kernel that its operator chooses."""
    operator = OPERATORS[definition.__name__]
    return _planned(definition, lambda *args: operator.choose(*args).function)


def on_kernel(definition: _Definition, kernels: Mapping[str, OperationKernel]) -> _Definition:
    """A function of plain.py, run by one back end's kernel. What that does not support is a ValueError."""
    return _planned(definition, partial(_checked_plan, kernels[definition.__name__]))


def run_once(make_plan: Callable[..., Plan[Result]], *args: Any, **options: Any) -> Result:
    """Plan for these arguments and run, with no checks."""
    return make_plan(*args, **options)(*args)


def _checked_plan(kernel: OperationKernel, *args: Any) -> Plan[Any]:
    if reason := kernel.unsupported(*args):
        raise ValueError(reason)
    return kernel.bind(*args)


def _outline_of_attend(*args: Any) -> Hashable:
    """Spelled out, which takes the host half as long as a loop over so many arrays."""
    q, keys, values, ids, valid, _pos, ratio, scale = args
    return (
        (q.shape, keys.shape, values.shape, ids.shape, valid.shape),
        (q.dtype, keys.dtype, values.dtype, ids.dtype, valid.dtype),
        ratio,
        scale if type(scale) is float else outline_of(scale),
    )


def _planned(definition: _Definition, make_plan: Callable[..., Plan[Any]]) -> _Definition:
    operation, signature = definition.__name__, inspect.signature(definition)
    at = list(signature.parameters).index("first_block" if operation == "pool" else "pos")

    def plan_and_last_position(*args: Any) -> tuple[Plan[Any], int]:
        try:
            plan = make_plan(*args[:at], 0, *args[at + 1 :])
        except ValueError:
            # No position is served, so each call is refused for its own reason.
            return make_plan, -1
        if operation != "attend":
            return plan, ORDINARY_TOKENS
        q, keys, *_ = args
        return plan, min(keys.shape[1], ORDINARY_TOKENS) - q.shape[0]

    def without_position(*args: Any) -> Hashable:
        return outline_of(*args[:at], *args[at + 1 :])

    outline = _outline_of_attend if operation == "attend" else without_position
    remembered = OPERATORS[operation].once_per_shape(plan_and_last_position, outline)

    @wraps(definition)
    def call(*args: Any, **named: Any) -> Any:
        if named or len(args) <= at:
            args = signature.bind(*args, **named).args
        if type(pos := args[at]) is int:
            plan, last = remembered(*args)
            if 0 <= pos <= last:
                return plan(*args)
        return run_once(make_plan, *args)

    return cast(_Definition, call)
