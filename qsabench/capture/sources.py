"""Where q, k or v may have come from: parts of the arrays that a block was seen to compute, and norms."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from qsabench.capture.trace import TracedCall

PROJECTIONS = ("linear", "matmul", "addmm")
_LARGEST_EPS = 1e-2


@dataclass(frozen=True, eq=False)
class Norm:
    weight: mx.array
    eps: float


@dataclass(frozen=True, eq=False)
class OperandSource:
    """The `columns`, [heads, head width], of an `array` that is [tokens, any width].

    A source is `original` if it is a projection's output or the block's input, so that no step precedes it.
    """

    array: mx.array
    columns: NDArray[Any]
    original: bool
    call: TracedCall | None

    def values(self, tokens: mx.array | slice = slice(None)) -> mx.array:
        return self.array[tokens][:, mx.array(self.columns)]


def sources(
    name: str, operands: Mapping[str, mx.array], calls: list[TracedCall], inputs: list[mx.array]
) -> Iterator[tuple[OperandSource, Sequence[Norm | None]]]:
    """Each possible source of operand `name`, with the norms that may have followed it."""
    tokens, heads, width = operands[name].shape
    norms: list[Norm | None] = [None, *_norms(calls, tokens * heads, width)]

    def parts(array: mx.array, original: bool, call: TracedCall | None) -> Iterator[OperandSource]:
        if array.size % tokens or not mx.issubdtype(array.dtype, mx.floating) or not has_values(array):
            return
        for columns in cuts(array.size // tokens, name, operands):
            yield OperandSource(array.reshape(tokens, -1), columns, original, call)
        if array.shape[-2:] == (tokens, width) and array.size > tokens * width:
            by_token = array.reshape(-1, tokens, width).swapaxes(0, 1).reshape(tokens, -1)
            for columns in cuts(by_token.shape[1], name, operands):
                yield OperandSource(by_token, columns, original, None)

    for call in reversed(calls):
        if call.kind in PROJECTIONS:
            yield from ((source, norms) for source in parts(call.output, True, call))
    for array in inputs:
        yield from ((source, norms) for source in parts(array, True, None))
    for call in reversed(calls):
        if call.kind == "rms_norm" and call.output.shape[-1] == width:
            yield from ((source, [_norm_of(call)]) for source in parts(call.arguments["x"], False, None))
        later = call.arguments["a"] if call.kind == "rope" else call.output
        if call.kind not in PROJECTIONS and later.size == operands[name].size:
            yield from ((source, [None]) for source in parts(later, False, None))


def cuts(total: int, name: str, operands: Mapping[str, mx.array]) -> Iterator[NDArray[Any]]:
    """The columns that operand `name` may take in a layer's `total`, alone or fused with the others."""
    sizes = {each: x[0].size for each, x in operands.items()}
    own = sizes.pop(name)
    # An interleaved layer repeats its parts for each key head. Otherwise it is one such group.
    for groups in dict.fromkeys((1, operands["k"].shape[1])):
        for start in dict.fromkeys(itertools.chain([0, sum(sizes.values())], sizes.values())):
            if total % groups == 0 and start + own <= total and (groups == 1 or own < total):
                grouped = np.arange(total).reshape(groups, -1)
                yield grouped[:, start // groups : (start + own) // groups].reshape(operands[name].shape[1:])


def factors(calls: list[TracedCall], largest: int) -> list[mx.array]:
    """The arrays of at most `largest` values by which the block multiplied: its weights and tables."""
    seen = (x for call in reversed(calls) if call.kind == "multiply" for x in call.arguments.values())
    return [x for x in seen if isinstance(x, mx.array) and 0 < x.size <= largest and has_values(x)]


def has_values(x: mx.array) -> bool:
    """Whether `x` can be evaluated, which a placeholder inside `mx.vmap` cannot."""
    try:
        mx.eval(x)
    except (ValueError, RuntimeError):
        return False
    return True


def _norm_of(call: TracedCall) -> Norm:
    weight = call.arguments["weight"]
    ones = mx.ones(call.output.shape[-1], call.output.dtype)
    return Norm(ones if weight is None else weight, float(call.arguments["eps"]))


def _norms(calls: list[TracedCall], rows: int, width: int) -> list[Norm]:
    """The norms that were called or may have been written by hand, for `rows` heads in all."""
    called = [c for c in reversed(calls) if c.kind == "rms_norm" and c.output.shape[-1] == width]
    epsilons = [float(call.arguments["eps"]) for call in called if call.arguments["weight"] is None]
    for call in reversed(calls):
        if call.kind == "add" and call.output.shape[-1:] == (1,) and call.output.size % rows == 0:
            terms = [x for x in call.arguments.values() if isinstance(x, float) or _is_number(x)]
            epsilons += [float(x) for x in terms if 0 < x <= _LARGEST_EPS]
    weights = [x.reshape(-1) for x in factors(calls, width) if x.size == width and x.dtype != mx.complex64]
    by_hand = [Norm(weight, eps) for eps in epsilons for weight in (*weights, mx.ones(width))]
    every = [*map(_norm_of, called), *by_hand]
    return list({(str(norm.weight.tolist()), norm.eps): norm for norm in every}.values())


def _is_number(x: object) -> bool:
    return isinstance(x, mx.array) and x.size == 1 and mx.issubdtype(x.dtype, mx.floating) and has_values(x)
