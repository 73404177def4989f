"""The ways to give one array other values. They work on any library's arrays, and on their own device.

A change gives None where it does not suit the array. Most are functions of the value alone, and so keep
order, symmetry and whatever is repeated, such as the halves of a RoPE table.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from qsabench.arrays.library import Arithmetic
from qsabench.checks.traits import Traits, noise_like

_HALF_STEP = 2**-10


@dataclass(frozen=True)
class Values:
    """An array's values `x` as `working_values` gives them. `step` is its dtype's rounding step."""

    x: Any
    library: Arithmetic
    traits: Traits
    step: float
    random: np.random.Generator

    @property
    def xp(self) -> Any:
        return self.library.xp

    def about(self, value: float) -> float:
        """A number near `value` that is no power of two, so that each draw rounds in its own way."""
        return value * float(self.random.uniform(1.05, 1.25))

    def noise(self) -> Any:
        return noise_like(self.x, self.library, self.random)

    def at(self, axis: int, chosen: Callable[[Any], Any]) -> Any:
        """A mask of the positions along `axis` for which `chosen` is true."""
        axis %= self.x.ndim
        positions = np.arange(self.x.shape[axis]).reshape(-1, *[1] * (self.x.ndim - axis - 1))
        return self.library.like(self.x, chosen(positions).astype(np.uint8)) != 0

    def one_row(self) -> Any:
        """A mask of one row of each matrix, or of the first half of a vector whose halves may differ."""
        if self.x.ndim == 1:
            return self.at(0, lambda at: at < (len(at) if self.traits.is_doubled else len(at) // 2))
        row = self.random.integers(self.x.shape[-2])
        return self.at(-2, lambda positions: positions == row)

    def rolled(self, x: Any, *axes: int) -> Any:
        shift = int(self.random.integers(1, max(2, x.shape[axes[0]])))
        # An even shift keeps neighbours that are pairs together.
        shift -= shift % 2 if shift > 1 else 0
        for axis in axes:
            x = self.xp.roll(x, shift, axis)
        return x

    def in_place_of(self, changed: Any) -> Any:
        """`changed`, but with the masks and the many zeros where they are."""
        if not self.traits.has_places:
            return changed
        is_kept = ~(self.xp.abs(self.x) < self.traits.mask_from)
        return self.xp.where(
            is_kept | (self.x == 0) if self.traits.has_many_zeros else is_kept, self.x, changed
        )


Change = Callable[[Values], Any]


class Rank(IntEnum):
    """How much an input matters. A slow function gets only the first ranks, and only `check` the wider."""

    ALWAYS = 0
    FIRST = 1
    USUAL = 2
    WIDER = 3
    # Only for a candidate that no other input has moved.
    LAST_RESORT = 4


@dataclass(frozen=True)
class Way:
    """A change, the words that follow an array's name for it, and the arrays that it `suits`.

    One that `is_special` counts only where the control gives its value a meaning.
    """

    words: str
    rank: Rank
    suits: Callable[[Traits], bool]
    change: Change
    is_special: bool = False


def has_alike(traits: Traits) -> bool:
    if traits.is_constant:
        return traits.is_float and not traits.is_normalised and math.isfinite(traits.mask_from)
    return _may_move(traits) or _is_data(traits)


def alike(values: Values) -> Any:
    """Other values of the same range: the rows in another order, and each value nearer to the middle."""
    x, traits = values.x, values.traits
    if traits.is_constant:
        # A matrix of ones may be a mask, and a vector of them is a fresh norm's weights.
        if traits.low == 1 and x.ndim > 1:
            return _thinned(values)
        return x * (0.5 + values.noise()) if traits.low else values.noise() / 2
    if _is_data(traits):
        middle = 0 if traits.low <= 0 <= traits.high else (traits.low + traits.high) / 2
        x = values.in_place_of(middle + (x - middle) * values.about(0.7))
    if _may_move(traits):
        x = values.rolled(x, -2, -1) if traits.is_symmetric else values.rolled(x, 0)
    return x


def _is_data(traits: Traits) -> bool:
    """Whether any value of the dtype could stand in the array. Whole numbers may be ids."""
    return not (traits.is_whole or traits.is_normalised or traits.is_constant)


def _is_fresh(traits: Traits) -> bool:
    """Zeros that stand for data that is yet to come, such as a bias or a first state."""
    return traits.is_constant and traits.is_float and traits.rms == 0 and math.isfinite(traits.mask_from)


def _is_free(traits: Traits) -> bool:
    """A symmetric matrix may have to stay positive definite."""
    return _is_data(traits) and not traits.is_symmetric


def has_one_gradient(traits: Traits) -> bool:
    """Whether every nearby array is as valid. Sides that agree only on valid ones differ in their slopes."""
    is_bound = traits.is_doubled or traits.has_places or traits.is_normalised
    return not is_bound and (traits.is_constant or _is_free(traits))


def _is_unordered(traits: Traits) -> bool:
    return _is_free(traits) and not traits.sorted_axes


def _may_move(traits: Traits) -> bool:
    return not (traits.is_mask or traits.has_places or 0 in traits.sorted_axes)


def _are_ids(traits: Traits) -> bool:
    return traits.is_whole and not (traits.is_mask or traits.is_constant)


def _are_counts(traits: Traits) -> bool:
    return traits.is_whole and traits.high > 1 and (traits.is_constant or not traits.sorted_axes)


def _has_one_sign(traits: Traits) -> bool:
    return traits.low >= 0 or traits.high <= 0


def _times(factor: float) -> Change:
    return lambda values: values.in_place_of(values.x * values.about(factor))


def _far_larger(values: Values) -> Any:
    """To an rms at which `exp` overflows in every dtype, and a square in float16."""
    return _times(min(max(128 / values.traits.rms, 16), 2**12))(values)


def _huge(values: Values) -> Any:
    """Past float16's range, or as near to its end as an array of it can be."""
    return _times(max((2**13 if values.step == _HALF_STEP else 2**17) / values.traits.rms, 2**6))(values)


def _huge_and_negative(values: Values) -> Any:
    """Under the -1e4 that often stands for minus infinity."""
    size = values.xp.abs(values.x) / max(values.traits.high, -values.traits.low)
    return values.in_place_of((1 + size) * -values.about(2e4))


def _offset(values: Values) -> float:
    """So far from zero that a variance from the mean square loses all of its digits."""
    return values.about(2 * values.traits.rms / math.sqrt(values.step))


def _far_smaller(values: Values) -> Any:
    """So that a mean square falls far under the usual epsilons, but not out of float16's range."""
    return _times(2**-9 if values.step == _HALF_STEP else 2**-12)(values)


def _shifted(by: Callable[[Values], float]) -> Change:
    return lambda values: values.in_place_of(values.x + by(values))


def _centred(values: Values) -> Any:
    traits = values.traits
    return values.in_place_of((values.x - (traits.low + traits.high) / 2) * values.about(2))


def _row_of(value: Callable[[Values], float]) -> Change:
    return lambda values: values.xp.where(values.one_row(), value(values), values.x)


def _row_starts_with(value: float) -> Change:
    def change(values: Values) -> Any:
        start = values.at(-1, lambda positions: positions < len(positions) // 2)
        return values.xp.where(values.one_row() & start, value, values.x)

    return change


def _outliers(values: Values) -> Any:
    peak = max(values.traits.high, -values.traits.low)
    return values.in_place_of(values.xp.where(values.xp.abs(values.x) > 0.7 * peak, values.x * 64, values.x))


def _on_a_grid(values: Values) -> Any:
    half = 2.0 ** math.floor(math.log2(values.traits.rms) - 1)
    return values.in_place_of(values.xp.floor(values.x / half + 0.5) * half)


def _repeated(axis: int) -> Change:
    """Half of the entries are the one before them. The last stays, since offsets must end where they did."""

    def change(values: Values) -> Any:
        length = values.x.shape[axis]
        chosen = values.random.choice(np.arange(1, length - 1), (length - 1) // 2, replace=False)
        is_copy = values.at(axis, lambda positions: np.isin(positions, chosen))
        return values.xp.where(is_copy, values.xp.roll(values.x, 1, axis), values.x)

    return change


def _thinned(values: Values) -> Any:
    """Some entries halved and rounded down, which turns a mask off. The first of each row stays."""
    x, xp = values.x, values.xp
    is_kept = (values.noise() < 0.6) | values.at(-1, lambda positions: positions == 0)
    return xp.where(is_kept, x, x ^ x if x.dtype == (x == x).dtype else x // 2)


def _raised(values: Values) -> Any:
    """Some zeros turned to one, which turns a mask on. The first of each row stays."""
    is_kept = (values.noise() < 0.6) | values.at(-1, lambda positions: positions == 0)
    return values.library.cast(~is_kept, values.x.dtype)


def _zeroed(values: Values) -> Any:
    """A row of zeros, and some in the other rows, as padding leaves them."""
    return values.xp.where(values.one_row() | (values.noise() < 0.25), 0, values.x)


def _parted(values: Values) -> Any:
    """All but the first of a batch are moved along their rows."""
    is_first = values.at(0, lambda positions: positions == 0)
    return values.xp.where(is_first, values.x, values.rolled(values.x, -1))


def _one_lower(values: Values) -> Any:
    x = values.x
    return values.xp.where((values.noise() < 0.5) & (x > 1), x - 1, x)


def _row_masked(values: Values) -> Any:
    return values.xp.where(values.one_row(), values.x.min(), values.x)


def _peaked(values: Values) -> Any:
    """All of each row's sum or norm in its largest element."""
    x, xp = values.x, values.xp
    is_top = values.library.cast(x == xp.amax(x, -1)[..., None], x.dtype)
    return is_top / is_top.sum(-1)[..., None]


EDGES = (
    Way("with other signs", Rank.FIRST, lambda t: _is_free(t) and _has_one_sign(t), _centred),
    Way(
        "with only negative values",
        Rank.FIRST,
        lambda t: _is_free(t) and t.high > 0,
        _shifted(lambda v: -v.traits.high - v.about(v.traits.rms / 4)),
    ),
    Way("with far larger values", Rank.FIRST, _is_data, _far_larger),
    Way("with repeated ids", Rank.FIRST, _are_ids, _repeated(0)),
    Way("with its mask moved", Rank.FIRST, lambda t: t.is_mask, lambda v: v.rolled(v.x, -1)),
    Way(
        "with some entries lower", Rank.FIRST, lambda t: t.is_constant and t.is_whole and t.low > 0, _thinned
    ),
    Way("with some entries one", Rank.FIRST, lambda t: t.is_constant and not (t.is_float or t.low), _raised),
    Way("with unlike rows", Rank.FIRST, lambda t: t.is_broadcast, _parted),
    Way("with large values", Rank.USUAL, _is_fresh, lambda v: (v.noise() - 0.5) * v.about(64)),
    Way("with a row of zeros", Rank.USUAL, _is_unordered, _row_of(lambda _: 0)),
    Way("with far smaller values", Rank.USUAL, _is_data, _far_smaller),
    Way("with larger values", Rank.USUAL, _is_data, _times(7)),
    Way(
        "with only positive values",
        Rank.USUAL,
        lambda t: _is_free(t) and t.low < 0,
        _shifted(lambda v: -v.traits.low + v.about(v.traits.rms / 4)),
    ),
    Way("far below zero", Rank.USUAL, _is_free, _shifted(lambda v: -_offset(v))),
    Way("with huge values", Rank.USUAL, _is_data, _huge),
    Way("with outliers", Rank.USUAL, _is_unordered, _outliers),
    Way("of another length", Rank.USUAL, lambda t: t.is_normalised and t.low < 0 < t.high, _times(3)),
    # Whole numbers in floats may still be ids, which wrap round when they are negative.
    Way("with fractions", Rank.USUAL, lambda t: t.is_float and _are_ids(t), _shifted(lambda v: v.about(0.3))),
    Way("negated", Rank.USUAL, lambda t: t.is_float and _are_ids(t) and not t.has_places, lambda v: -v.x),
    Way("with a row masked", Rank.USUAL, lambda t: t.is_mask and not t.is_normalised, _row_masked),
    Way("with some ids zero", Rank.USUAL, lambda t: _are_ids(t) and not t.sorted_axes, _zeroed),
    Way("with lower ids", Rank.USUAL, lambda t: _are_ids(t) and not t.sorted_axes, _thinned),
    Way("with some entries one lower", Rank.USUAL, _are_counts, _one_lower),
    Way("with its ids in another order", Rank.USUAL, lambda t: t.is_range, lambda v: v.rolled(v.x, -1)),
    Way(
        "with one value in each row",
        Rank.USUAL,
        lambda t: t.is_normalised and t.low >= 0 and not t.is_whole,
        _peaked,
    ),
    Way("far above zero", Rank.WIDER, _is_free, _shifted(_offset)),
    Way("with huge negative values", Rank.WIDER, _is_unordered, _huge_and_negative),
    Way("with tiny values", Rank.WIDER, _is_data, _times(2**-24)),
    Way("with few distinct values", Rank.WIDER, _is_unordered, _on_a_grid),
    Way("with a row of one value", Rank.WIDER, _is_unordered, _row_of(lambda v: v.about(v.traits.rms))),
    Way(
        "with its columns moved",
        Rank.WIDER,
        lambda t: _is_unordered(t) and _may_move(t),
        lambda v: v.rolled(v.x, -1),
    ),
    Way(
        "with ids repeated in a row",
        Rank.WIDER,
        lambda t: _are_ids(t) and 0 not in t.sorted_axes,
        _repeated(-1),
    ),
    Way("with -inf", Rank.WIDER, _is_unordered, _row_starts_with(-math.inf), is_special=True),
    Way("with inf", Rank.WIDER, _is_unordered, _row_starts_with(math.inf), is_special=True),
    # It follows the infinities: a control that answers as it did for one of them gives NaN no meaning.
    Way("with NaN", Rank.WIDER, _is_unordered, _row_starts_with(math.nan), is_special=True),
)


def anything_else(values: Values) -> Any:
    """Other values for any array at all, which show only whether a function reads it."""
    x, traits = values.x, values.traits
    if x.dtype == (x == x).dtype:
        return ~x
    if traits.high == traits.low == 0:
        return x + 1
    return x // 2 if traits.is_whole else x / 2


def sliced(array: Any, xp: Any) -> Any:
    """The same values as a slice of a wider array, as q is of a fused q/k/v."""
    if math.prod(array.shape[:-1]) == 1:
        return xp.stack([array, array], -1)[..., 0]
    return xp.concatenate([array, array], -1)[..., : array.shape[-1]]


def transposed(array: Any, xp: Any) -> Any:
    """The same values with the last two axes swapped in memory."""
    swapped = array.swapaxes(-1, -2)
    return swapped.reshape(-1).reshape(swapped.shape).swapaxes(-1, -2)
