"""The other inputs that a case is checked on, in the order in which they matter."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from qsabench.arrays import Array, converted, library_of
from qsabench.arrays.walk import Place
from qsabench.arrays.writing import CANNOT_WRITE
from qsabench.base.privacy import scrub
from qsabench.checks import changes
from qsabench.checks.changes import Change, Rank, Values
from qsabench.checks.precision import precision_of
from qsabench.checks.traits import Traits, traits_of, working_values

# With more arrays than this, they are first changed all at once, which mostly clears them all in one call.
_FEW_ARRAYS = 3


class Kind(Enum):
    """A difference on an `ALIKE` input is a mismatch. One on an `EDGE` shows that the candidate is narrow."""

    GIVEN = "given"
    ALIKE = "alike"
    EDGE = "edge"
    # It may break any rule of the inputs, so it shows only whether a side reads an array.
    ANY = "any"


@dataclass(frozen=True, eq=False)
class Operand:
    """The input arrays that hold equal values, and so vary together. `key` is the same in any process.

    One that `is_pinned` shows too little of its kind to be given other values, as a single number does.
    """

    key: str
    given: dict[Place, Array]
    is_pinned: bool = False

    @cached_property
    def name(self) -> str:
        return scrub(str(next(iter(self.given))))

    @cached_property
    def example(self) -> Array:
        """The narrowest of them, whose values all can hold."""
        return max(self.given.values(), key=lambda array: precision_of(array).step)

    @cached_property
    def traits(self) -> Traits:
        with library_of(self.example).working_on(self.example), np.errstate(all="ignore"):
            return traits_of(self.example)

    @property
    def can_vary(self) -> bool:
        """Some dtypes have no arithmetic."""
        with suppress(*CANNOT_WRITE):
            return self.traits is not None
        return False

    @property
    def has_alike(self) -> bool:
        return not self.is_pinned and self.can_vary and changes.has_alike(self.traits)

    def changed(self, change: Change, random: np.random.Generator) -> dict[Place, Array]:
        values = Values(*working_values(self.example), self.traits, precision_of(self.example).step, random)
        new = converted(change(values).reshape(self.example.shape), self.example)
        return {place: converted(new, array) for place, array in self.given.items()}


@dataclass(frozen=True)
class Variation:
    """Another input: the `operands` under a `change` of their values, or in another `layout`.

    With no operands, it is the given input, or else the call after the first if `seeds` is false. Each `draw`
    of it has other random numbers.
    """

    words: str
    kind: Kind
    rank: Rank = Rank.ALWAYS
    operands: tuple[Operand, ...] = ()
    change: Change | None = None
    layout: Callable[[Any, Any], Any] | None = None
    is_special: bool = False
    seeds: bool = True
    draw: int = 0

    @property
    def name(self) -> str:
        return f"{self.operands[0].name} {self.words}" if len(self.operands) == 1 else self.words

    @property
    def key(self) -> str:
        """Names it in another process too, where the inputs may be in another order."""
        return f"{self.operands[0].key if len(self.operands) == 1 else ''} {self.words} {self.draw}"

    def drawn_again(self, draw: int = 1) -> "Variation":
        return replace(self, draw=draw)

    def arrays(self, seed: int) -> dict[Place, Array]:
        """The arrays that take the place of given ones."""
        found: dict[Place, Array] = {}
        for operand in self.operands:
            with library_of(operand.example).working_on(operand.example), np.errstate(all="ignore"):
                if self.change:
                    random = np.random.default_rng([seed, self.draw, zlib.crc32(operand.key.encode())])
                    found |= operand.changed(self.change, random)
                elif self.layout:
                    found |= {at: self.layout(x, library_of(x).xp) for at, x in operand.given.items()}
        return found


GIVEN = Variation("the given inputs", Kind.GIVEN)
GRADIENTS = Variation("the gradients under a random upstream gradient", Kind.EDGE)
NEXT_CALL = Variation("the next call, without seeding again", Kind.ALIKE, seeds=False)


def variations_of(operands: Sequence[Operand], draws: bool, is_isolated: bool) -> list[Variation]:
    """All that suit these arrays, by rank, for a function that `draws` random numbers or not.

    A process that `is_isolated` can be replaced if an input breaks its GPU.
    """
    operands = [each for each in operands if each.can_vary]
    last = [Variation("changed", Kind.ANY, Rank.LAST_RESORT, (x,), changes.anything_else) for x in operands]
    operands = [each for each in operands if not each.is_pinned]
    found, alike = [NEXT_CALL] if draws else [], [each for each in operands if each.has_alike]
    rank = Rank.FIRST if len(alike) > _FEW_ARRAYS else Rank.ALWAYS
    # Some faults show only when two constants both move, as a norm's weight and its bias.
    if rank is Rank.FIRST or sum(each.traits.is_constant for each in alike) > 1:
        found.append(all_at_once(alike))
    found += [Variation("with other values", Kind.ALIKE, rank, (each,), changes.alike) for each in alike]
    found += [edge for each in operands for edge in _edges(each, is_isolated)]
    if draws:
        # Noise that is laid out like an input falls on other elements when the strides change.
        found = [each for each in found if not each.layout]
    return sorted(found + last, key=lambda variation: variation.rank)


def all_at_once(operands: Sequence[Operand]) -> Variation:
    """Other values for each array that has any."""
    alike = tuple(each for each in operands if each.has_alike)
    return Variation("all inputs with other values", Kind.ALIKE, operands=alike, change=changes.alike)


def _edges(operand: Operand, is_isolated: bool) -> Iterator[Variation]:
    # Some of a library's kernels assert that probabilities are in range, which breaks the GPU for good.
    may_assert = library_of(operand.example).asserts_on(operand.example) and not operand.traits.is_whole
    is_risky = not is_isolated and may_assert and 0 <= operand.traits.low <= operand.traits.high <= 1
    for way in changes.EDGES:
        if way.suits(operand.traits) and not is_risky:
            yield Variation(way.words, Kind.EDGE, way.rank, (operand,), way.change, None, way.is_special)
    # Equal constants may be so by chance, as a fresh layer's scale and shift are.
    (place, first), *others = operand.given.items()
    twins = [x for _, x in others if x is not first and type(x) is type(first) and x.dtype == first.dtype]
    if twins and operand.traits.is_constant and operand.has_alike:
        part = Operand(f"{operand.key} alone", {place: first})
        yield Variation("alone with other values", Kind.EDGE, Rank.USUAL, (part,), changes.alike)
    if all(library_of(array).can_lay_out(array) for array in operand.given.values()):
        yield Variation("as a strided slice", Kind.EDGE, Rank.FIRST, (operand,), layout=changes.sliced)
        if min(operand.example.shape[-2:]) > 1 and operand.example.ndim > 1:
            words = "with transposed strides"
            yield Variation(words, Kind.EDGE, Rank.USUAL, (operand,), layout=changes.transposed)
