"""Pairing the calls of two models' modules: by path, by weights, by order, and by what they hold."""

from collections import defaultdict, deque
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
    found: dict[Key, SeenCall] = {}
    _pair_by(lambda call: call.key, ours, theirs, found)
    innermost = [[call for call in side if not call.children] for side in (ours, theirs)]
    _pair_by(lambda call: call.weights, innermost[0], innermost[1], found)
    _pair_in_order(innermost[0], innermost[1], found)
    # Fusing projections keeps the number of weights, unless it is part of the mistake.
    _pair_holders(lambda call: sum(size for size, *_ in call.weights), ours, theirs, found)
    _pair_holders(lambda _: None, ours, theirs, found)
    return found


def _pair_by(
    mark: Callable[[SeenCall], Hashable],
    ours: Sequence[SeenCall],
    theirs: Sequence[SeenCall],
    found: dict[Key, SeenCall],
) -> None:
    """Calls that are still single are paired if they have the same mark, and outputs of the same sizes."""
    taken, waiting = set(found.values()), defaultdict[Hashable, deque[SeenCall]](deque)
    single = [call for call in ours if call.key not in found]
    for call in theirs if single else ():
        if call not in taken and mark(call):
            waiting[mark(call), call.sizes].append(call)
    for call in single:
        if waiting and (alike := waiting.get((mark(call), call.sizes))):
            found[call.key] = alike.popleft()


def _pair_in_order(ours: Sequence[SeenCall], theirs: Sequence[SeenCall], found: dict[Key, SeenCall]) -> None:
    """Between the pairs so far. A module that only passes its input on, as dropout does, is left out."""
    ours, theirs = ([call for call in side if not call.passes_on] for side in (ours, theirs))
    taken = set(found.values())

    def form(call: SeenCall) -> Hashable:
        return call.sizes, max((size for size, *_ in call.weights), default=0)

    marks = [found.get(call.key) or form(call) for call in ours]
    other_marks = [call if call in taken else form(call) for call in theirs]
    for at, other_at, length in SequenceMatcher(None, marks, other_marks, False).get_matching_blocks():
        for offset in range(length):
            found.setdefault(ours[at + offset].key, theirs[other_at + offset])


def _pair_holders(
    mark: Callable[[SeenCall], Hashable],
    ours: Sequence[SeenCall],
    theirs: Sequence[SeenCall],
    found: dict[Key, SeenCall],
) -> None:
    """Calls with the same mark that hold the same pairs, unless one side wraps those more often."""
    names: dict[SeenCall, SeenCall] = {each: each for each in found.values()}
    names |= {call: found[call.key] for call in ours if call.key in found}
    held: dict[SeenCall, frozenset[SeenCall]] = {}
    holders = defaultdict[Hashable, tuple[list[SeenCall], list[SeenCall]]](lambda: ([], []))
    for at, side in enumerate((ours, theirs)):
        # A call ends after those that it holds.
        for call in side:
            own = [names[call]] if call in names and not call.children else []
            held[call] = frozenset(own).union(*(held[child] for child in call.children))
            if held[call] and call not in names:
                holders[mark(call), held[call], call.sizes][at].append(call)
    for calls, others in holders.values():
        if len(calls) == len(others):
            found.update(zip((call.key for call in calls), others, strict=True))
