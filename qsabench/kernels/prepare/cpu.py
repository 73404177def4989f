"""The fused preparation on x86-64 and arm64 processors.

prepare.cpp is the kernel, built for each dtype and form of head. primitive.cpp puts it in MLX's graph. That
one reads MLX's headers, which takes seconds, so it is built apart and only once.
"""

import copy
import ctypes
from functools import partial
from pathlib import Path

import mlx.core as mx

from qsabench.capture.preparation import OPERANDS, Preparation, Rope
from qsabench.kernels import native
from qsabench.kernels.prepare import launch

SOURCE = Path(__file__).with_name("prepare.cpp")
_PRIMITIVE = Path(__file__).with_name("primitive.cpp")
MOST_TOKENS_ROUNDED_AS_MLX = 1024
_ABSENT = -1
# The kernel keeps the angles of a few tokens on the stack.
_WIDEST_ROPE = 2048


class _NativePlan(ctypes.Structure):
    """`Plan` in primitive.cpp."""

    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("operands", ctypes.c_int),
        ("constants", ctypes.c_int),
        ("weight", ctypes.c_int * len(OPERANDS)),
        ("tables", ctypes.c_int * len(OPERANDS)),
        ("eps", ctypes.c_float),
        ("prefill", ctypes.c_bool),
    )


def unsupported(operands: launch.Operands, preparation: Preparation) -> str | None:
    """Why the kernel cannot prepare these operands on this machine, if it cannot."""
    if reason := launch.unsupported_operands(operands, preparation):
        return reason
    if preparation.rope and preparation.rope.width > _WIDEST_ROPE:
        return f"RoPE turns more than {_WIDEST_ROPE:,} channels"
    return native.unavailable()


def rounds_products(tokens: int, rope: Rope | None) -> bool:
    """Whether to round the tables and each product to the operand's dtype, as the CPU's `mx.fast.rope` does.

    That keeps the bits of a model that calls it, and so its golden records. It makes the loop about half
    as long again, so long inputs are rounded only once, which is also nearer to the truth.
    """
    return bool(rope and rope.angles) and tokens <= MOST_TOKENS_ROUNDED_AS_MLX


def macros(x: mx.array, rope: Rope | None, rounding: bool) -> list[str]:
    """The compiler's flags that fit prepare.cpp to operands like `x`."""
    return [
        f"-DELEMENT={str(x.dtype).rpartition('.')[2]}",
        f"-DWIDTH={x.shape[2]}",
        f"-DROTATED={rope.width if rope else 0}",
        f"-DINTERLEAVED={int(bool(rope and rope.interleaved))}",
        f"-DROUND_PRODUCTS={int(rounding)}",
    ]


def tables(rope: Rope, dtype: mx.Dtype, rounding: bool) -> list[mx.array]:
    """The cosines and sines as the kernel reads them."""
    return [(table.astype(dtype) if rounding else table).astype(mx.float32) for table in (rope.cos, rope.sin)]


def fuse(operands: launch.Operands, preparation: Preparation) -> launch.Fused:
    """One operation that prepares operands like these, at any strides."""
    return _bind(operands, preparation, rounding=_rounding(operands, preparation), prefill=False)


def probe(operands: launch.Operands, preparation: Preparation) -> str | None:
    """Why the very build that `fuse` would use fails on a few tokens, if it does."""
    prefilled = partial(_bind, rounding=_rounding(operands, preparation), prefill=True)
    return launch.probe(prefilled, operands, preparation)


def _rounding(operands: launch.Operands, preparation: Preparation) -> bool:
    return rounds_products(next(iter(operands.values())).shape[0], preparation.rope)


def _bind(operands: launch.Operands, preparation: Preparation, rounding: bool, prefill: bool) -> launch.Fused:
    if reason := unsupported(operands, preparation):
        raise ValueError(f"The CPU kernel cannot be used: {reason}.")
    names, forms = list(operands), [(x.shape, x.dtype) for x in operands.values()]
    plan, dtype = _plan(operands, preparation, rounding, prefill), forms[0][1]
    bound = _constants(names, dtype, preparation, rounding)
    mx.eval(bound)
    add_to_graph = native.load(_PRIMITIVE, *native.with_mlx()).add_to_graph
    add_to_graph.restype = ctypes.c_char_p
    offset, pointers = native.array_offset() or 0, ctypes.c_void_p * (len(names) + len(bound))

    def fused(given: launch.Operands, constants: Preparation | None = None, /) -> dict[str, mx.array]:
        # New handles, since each is turned into its operand's output.
        handles = [mx.array.__copy__(given[name]) for name in names]
        # The kernel would read past the end of anything smaller.
        if (found := [(x.shape, x.dtype) for x in handles]) != forms:
            raise ValueError(f"This kernel was bound to {forms}, not {found}. Choose one for these operands.")
        arrays = handles + (_constants(names, dtype, constants, rounding) if constants else bound)
        if error := add_to_graph(ctypes.byref(plan), pointers(*[id(x) + offset for x in arrays])):
            raise RuntimeError(error.decode(errors="replace"))
        return dict(zip(names, handles, strict=True))

    return fused


def _plan(operands: launch.Operands, preparation: Preparation, rounding: bool, prefill: bool) -> _NativePlan:
    """It refers to the arrays of `_constants` by their places."""
    first = next(iter(operands.values()))
    flags = macros(first, preparation.rope, rounding)
    kernel = native.load(SOURCE, *native.for_this_processor(), *flags).prepare_operand
    plan = _NativePlan(
        ctypes.cast(kernel, ctypes.c_void_p), len(operands), eps=preparation.eps, prefill=prefill
    )
    rope = preparation.rope
    plan.constants = 2 if rope else 0
    for place, name in enumerate(operands):
        plan.tables[place] = len(operands) if rope and name != "v" else _ABSENT
        plan.weight[place] = len(operands) + plan.constants if name in preparation.norms else _ABSENT
        plan.constants += name in preparation.norms
    return plan


def _constants(names: list[str], dtype: mx.Dtype, preparation: Preparation, rounding: bool) -> list[mx.array]:
    """Handles of the tables, and then of the named operands' norm weights."""
    arrays = tables(preparation.rope, dtype, rounding) if preparation.rope else []
    arrays += [preparation.norms[name] for name in names if name in preparation.norms]
    return [copy.copy(mx.contiguous(x)) for x in arrays]


KERNEL = launch.PrepareKernel(
    backend="cpu", label="C++ kernel", unsupported=unsupported, probe=probe, bind=fuse
)
