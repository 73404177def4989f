"""The fused preparation on x86-64 and arm64 processors.

prepare.cpp is the kernel, built for each dtype and form of head. primitive.cpp puts it in MLX's graph. That
one reads MLX's headers, which takes seconds, so it is built apart and only once.

The kernel rounds wherever MLX's operations do, so its bits are those of the fallback.
"""

import copy
import ctypes
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from qsabench.capture.preparation import OPERANDS, Preparation, Rope
from qsabench.kernels import native
from qsabench.kernels.prepare import launch
from qsabench.kernels.probe import noise

SOURCE = Path(__file__).with_name("prepare.cpp")
_PRIMITIVE = Path(__file__).with_name("primitive.cpp")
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


def macros(x: mx.array, rope: Rope | None) -> list[str]:
    """The compiler's flags that fit prepare.cpp to operands like `x`."""
    rounds_products = rope is not None and launch.table_dtype(rope, x.dtype) == x.dtype
    return [
        f"-DELEMENT={str(x.dtype).rpartition('.')[2]}",
        f"-DWIDTH={x.shape[2]}",
        f"-DROTATED={rope.width if rope else 0}",
        f"-DINTERLEAVED={int(bool(rope and rope.interleaved))}",
        f"-DROUND_PRODUCTS={int(rounds_products)}",
    ]


def tables(rope: Rope, dtype: mx.Dtype) -> list[mx.array]:
    """The cosines and sines as the kernel reads them, for operands of `dtype`."""
    return [
        table.astype(launch.table_dtype(rope, dtype)).astype(mx.float32) for table in (rope.cos, rope.sin)
    ]


def fuse(operands: launch.Operands, preparation: Preparation, prefill: bool = False) -> launch.Fused:
    """One operation that prepares operands like these, at any strides."""
    if reason := unsupported(operands, preparation):
        raise ValueError(f"The CPU kernel cannot be used: {reason}.")
    if not preparation.norms or norm_has_mlxs_bits():
        return _bind(operands, preparation, prefill)
    rest = _bind(operands, replace(preparation, norms={}), prefill)

    def after_mlxs_norm(
        given: launch.Operands, constants: Preparation | None = None, /
    ) -> dict[str, mx.array]:
        norms, normed = (constants or preparation).norms, dict(given)
        for name in norms.keys() & given.keys():
            normed[name] = mx.fast.rms_norm(given[name], norms[name], preparation.eps)
        return rest(normed, constants and replace(constants, norms={}))

    return after_mlxs_norm


def probe(operands: launch.Operands, preparation: Preparation) -> str | None:
    """Why the very build that `fuse` would use fails on a few tokens, if it does."""
    return launch.probe(partial(fuse, prefill=True), operands, preparation)


@cache
def norm_has_mlxs_bits() -> bool:
    """Whether MLX adds the squares of a row in order, as the kernel does. With vector sums it does not."""
    x = np.array(noise((64, 96), mx.float32, seed=0))
    scales = 1 / np.sqrt(np.cumsum(x * x, axis=1)[:, -1:] * np.float32(1 / 96))
    return np.array_equal(mx.fast.rms_norm(mx.array(x), None, 0.0, stream=mx.cpu), x * scales)


def _bind(operands: launch.Operands, preparation: Preparation, prefill: bool) -> launch.Fused:
    names, forms = list(operands), [(x.shape, x.dtype) for x in operands.values()]
    plan, dtype = _plan(operands, preparation, prefill), forms[0][1]
    bound = _constants(names, dtype, preparation)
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
        arrays = handles + (_constants(names, dtype, constants) if constants else bound)
        if error := add_to_graph(ctypes.byref(plan), pointers(*[id(x) + offset for x in arrays])):
            raise RuntimeError(error.decode(errors="replace"))
        return dict(zip(names, handles, strict=True))

    return fused


def _plan(operands: launch.Operands, preparation: Preparation, prefill: bool) -> _NativePlan:
    """What the primitive needs to know. It refers to the arrays of `_constants` by their places."""
    first = next(iter(operands.values()))
    flags = macros(first, preparation.rope)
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


def _constants(names: list[str], dtype: mx.Dtype, preparation: Preparation) -> list[mx.array]:
    """Handles of the tables, and then of the named operands' norm weights."""
    arrays = tables(preparation.rope, dtype) if preparation.rope else []
    arrays += [preparation.norms[name] for name in names if name in preparation.norms]
    return [copy.copy(mx.contiguous(x)) for x in arrays]


KERNEL = launch.PrepareKernel(
    backend="cpu", label="C++ kernel", unsupported=unsupported, probe=probe, bind=fuse
)
