"""Pairing the calls of two models' modules: by path, by weights, by order, and by what they hold."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from typing import Any

import mlx.core as mx

from qsabench.arrays import to_mlx
from qsabench.models.libraries import weights_of
from qsabench.models.shelf import Shelved

# A module's path, and how often it was called before.
Key = tuple[str, int]


@dataclass(eq=False)
class SeenCall:
    """One call of a module. `sizes` are those of its float outputs, which `outputs` has if they were kept.

    `numbers` are its arguments that are whole numbers, such as an offset.
    """

    key: Key
    module: Any
    children: list["SeenCall"] = field(default_factory=list)
    sizes: tuple[int, ...] = ()
    passes_on: bool = False
    numbers: dict[int | str, int] = field(default_factory=dict)
    inputs: list[Shelved] = field(default_factory=list)
    outputs: list[Shelved] = field(default_factory=list)
    on_a_small_input: Shelved | None = None

    @property
    def name(self) -> str:
        return f"{self.key[0]} ({type(self.module).__name__})"

    @property
    def weight_count(self) -> int:
        return sum(size for size, *_ in self.weights)

    @cached_property
    def weights(self) -> tuple[tuple[int, float, float], ...]:
        """Each weight's size and its two ends, which no transposing changes, as 16 bits would have them."""
        found = []
        for weight in weights_of(self.module):
            if 0 not in weight.shape:
                ends = (to_mlx(weight[(at,) * weight.ndim]).astype(mx.bfloat16) for at in (0, -1))
                found.append((int(mx.array(weight.shape).prod()), *map(float, ends)))
        return tuple(sorted(found))  # type: ignore[arg-type]


def matched(ours: Sequence[SeenCall], theirs: Sequence[SeenCall]) -> dict[Key, SeenCall]:
    """The call among `theirs` for each of `ours` that has one."""
    found: dict[SeenCall, SeenCall] = {}

    def pair(mark: Callable[[SeenCall], Hashable], is_strict: bool = False) -> None:
        """Calls that are still single, in order, if they have the same mark and outputs of the same sizes.

        With `is_strict`, both sides must have as many, since one may have a wrapper more.
        """
        if len(found) >= min(len(ours), len(theirs)):
            return
        taken = {*found, *found.values()}
        alike = defaultdict[Hashable, tuple[list[SeenCall], list[SeenCall]]](lambda: ([], []))
        for at, side in enumerate((ours, theirs)):
            for call in side:
                if call not in taken and (own := mark(call)):
                    alike[own, call.sizes][at].append(call)
        for calls, others in alike.values():
            if len(calls) == len(others) or not is_strict:
                found.update(zip(calls, others, strict=False))

    pair(lambda call: call.key)
    pair(lambda call: not call.children and call.weights)
    _pair_in_order(ours, theirs, found)
    held = _pairs_held([*ours, *theirs], found)
    # Fused projections have as many weights, and so has a block whose modules one side never calls.
    pair(lambda call: call.weight_count and (held[call], call.weight_count), is_strict=True)
    pair(held.get, is_strict=True)
    return {call.key: other for call, other in found.items()}


def _pair_in_order(
    ours: Sequence[SeenCall], theirs: Sequence[SeenCall], found: dict[SeenCall, SeenCall]
) -> None:
    """The innermost calls between the pairs so far, unless they only pass their input on, like dropout."""
    ours, theirs = ([x for x in side if not x.children and not x.passes_on] for side in (ours, theirs))
    taken = set(found.values())

    def form(call: SeenCall) -> Hashable:
        return call.sizes, max((size for size, *_ in call.weights), default=0)

    marks = [found.get(call) or form(call) for call in ours]
    other_marks = [call if call in taken else form(call) for call in theirs]
    for at, other_at, length in SequenceMatcher(None, marks, other_marks, False).get_matching_blocks():
        for offset in range(length):
            found.setdefault(ours[at + offset], theirs[other_at + offset])


def _pairs_held(
    calls: Sequence[SeenCall], found: dict[SeenCall, SeenCall]
) -> dict[SeenCall, frozenset[SeenCall]]:
    """The pairs of innermost calls within each of `calls`, which follow those that they hold."""
    names = found | {call: call for call in found.values()}
    held: dict[SeenCall, frozenset[SeenCall]] = {}
    for call in calls:
        own = [names[call]] if call in names and not call.children else []
        held[call] = frozenset(own).union(*(held[child] for child in call.children))
    return held
