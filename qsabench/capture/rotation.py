"""Recovering a RoPE that was written by hand, from values before and after it.

RoPE multiplies each pair of channels, read as a complex number, by a factor that all heads share. A fit of
that factor shows the pairing and the width, but carries the activations' rounding. So it is used to recognise
the block's own tables among the arrays by which the block multiplied.

`before` and `after` are float32 [tokens, heads, head width]. `limit` is the relative error of rounding.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]
_TINY = 1e-30


@dataclass(frozen=True)
class Pairing:
    width: int
    interleaved: bool

    def pairs(self, x: Values) -> Values:
        turned = x[..., : self.width]
        first, second = (turned[..., ::2], turned[..., 1::2]) if self.interleaved else np.split(turned, 2, -1)
        return np.asarray(first + 1j * second)

    def fit(self, before: Values, after: Values) -> tuple[Values, Values]:
        """cos + i sin by least squares, and the weight of the evidence for it: both [tokens, width / 2]."""
        x, y = self.pairs(before), self.pairs(after)
        energy = (abs(x) ** 2).sum(1)
        return ((x.conj() * y).sum(1) + _TINY) / (energy + _TINY), energy


def as_values(x: mx.array) -> Values:
    return np.array(x.astype(mx.float32))


def may_be_turned(before: Values, after: Values, limit: float) -> bool:
    """Whether the inner products of each token's heads stay in proportion, as under any rotation."""
    ours, theirs = (x @ x.swapaxes(1, 2) for x in (before, after))
    ours, theirs = (x / (np.linalg.norm(x) + _TINY) for x in (ours, theirs))
    return bool(np.linalg.norm(ours - theirs) <= limit)


def pairings(before: Values, after: Values, limit: float) -> list[Pairing]:
    """The pairings under which some rotation turns `before` into `after`, the narrowest first."""

    def explains(pairing: Pairing) -> bool:
        factor, _ = pairing.fit(before, after)
        turned = pairing.pairs(before) * factor[:, None] - pairing.pairs(after)
        kept = (before - after)[..., pairing.width :]
        return bool(np.hypot(np.linalg.norm(turned), np.linalg.norm(kept)) <= limit * np.linalg.norm(after))

    widths = range(2, before.shape[2] + 1, 2)
    return list(filter(explains, (Pairing(width, each) for width in widths for each in (False, True))))


def possible_tables(factors: list[mx.array], tokens: int) -> list[Values]:
    """Every reading of `factors` as [tokens, pairs]: a table may repeat its columns, or mix in another's."""
    found: dict[bytes, Values] = {}
    for factor in factors:
        if factor.size % tokens == 0:
            for part in (factor.real, factor.imag) if factor.dtype == mx.complex64 else (factor,):
                table = as_values(part).reshape(tokens, -1)
                strided = [table[:, start::step] for step in (1, 2, 4) for start in range(step)]
                readings = [*strided, *np.array_split(table, 2, axis=1)]
                found |= {each.tobytes(): each for each in readings if each.size}
    return list(found.values())


def recognised(
    fitted: Values, energy: Values, tables: list[Values], rows: Values, limit: float
) -> list[Values]:
    """The tables that, side by side, agree with `fitted` in their `rows`. A block that turns each position
    axis apart has several. Empty if none do."""

    def matches(start: int) -> Iterator[tuple[int, float, Values]]:
        for table in tables:
            span = slice(start, start + table.shape[1])
            for sign in (1, -1) if span.stop <= fitted.shape[1] else ():
                error = np.average(
                    (sign * table[rows] - fitted[:, span]) ** 2, weights=energy[:, span] + _TINY
                )
                if error <= limit**2:
                    yield -table.shape[1], error, sign * table

    found: list[Values] = []
    while (done := sum(table.shape[1] for table in found)) < fitted.shape[1]:
        if not (best := min(matches(done), key=lambda match: match[:2], default=None)):
            return []
        found.append(best[2])
    return found
