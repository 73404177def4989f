"""A trial's inputs: noticing when a function changes them, varying them on purpose, and restoring them."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from qsabench.arrays import Array, dtype_name, finish, is_array, library_of, snapshot
from qsabench.arrays.fingerprint import TypeName, digest_of, quick_summary, summary
from qsabench.arrays.walk import Place, Role, leaves, unopened
from qsabench.arrays.writing import CANNOT_WRITE, overwritten, try_assign, with_arrays
from qsabench.checks.difference import Extent
from qsabench.checks.variations import Operand, Variation

# Any other path has a key of free text, which may be private, so a result holds only its digest.
_PLAIN_PATH = re.compile(r"(\[\d+\]|\.\w{1,32})+")


class CannotVary(Exception):
    """An array cannot be given the values of a variation, as when its dtype has no arithmetic."""


class GuardedInputs:
    """Both sides read these very arrays: separate copies can differ in speed by a tenth.

    `hash` and `parts` are stored. A digest for each part tells a changed value from a new arrangement.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tuple(values)
        self.given = self.current()
        self.arrays = list({id(array): array for array in self.given.values()}.values())
        finish(self.arrays)
        self.unopened = unopened(self.values, Role.INPUT)
        self._summaries = {id(array): summary(array) for array in self.arrays}
        sealed = [
            (at, self._summaries.get(id(x)) or summary(x)) for at, x in leaves(self.values, sealed=True)
        ]
        self.hash = digest_of((place.path, each) for place, each in sealed)
        self.parts = _parts([*sealed, *((at, self._summaries[id(x)]) for at, x in self.given.items())])
        copies = {id(array): snapshot(array) for array in self.arrays}
        self._originals = {place: copies[id(array)] for place, array in self.given.items()}
        self._signature, self.spoiled = self._current_signature(), False
        # The bits and extents of a control's outputs on each variation, for the case's later trials.
        self.answers: dict[Hashable, tuple[str, dict[Place, Extent]]] = {}

    def current(self) -> dict[Place, Array]:
        """The arrays that the sides would read now. `nn.value_and_grad` gives a module new ones."""
        return {place: leaf for place, leaf in leaves(self.values) if is_array(leaf) and not place.numbers}

    @cached_property
    def operands(self) -> list[Operand]:
        equal: dict[str, dict[Place, Array]] = defaultdict(dict)
        for place, array in self.given.items():
            match self._summaries[id(array)]:
                case (tuple() as shape, str(), int() as checksum) if array.nbytes:
                    equal[digest_of([shape, checksum])][place] = self._originals[place]
        return [
            Operand(key, arrays, all(math.prod(x.shape) == 1 for x in arrays.values()))
            for key, arrays in equal.items()
        ]

    def varying(self) -> frozenset[Place]:
        """The places of the arrays that are not constant."""
        return frozenset(
            at for x in self.operands if x.can_vary and not x.traits.is_constant for at in x.given
        )

    def pin(self, places: frozenset[Place]) -> None:
        """Leave the values at `places` as they are."""
        self.operands = [
            x if places.isdisjoint(x.given) else replace(x, is_pinned=True) for x in self.operands
        ]

    def original(self, place: Place) -> Array:
        return self._originals[place]

    def can_all_be_written(self) -> bool:
        """If not, a side that reads its array through a closure never saw the stand-in."""
        return all(try_assign(array, self._originals[place]) for place, array in self.given.items())

    def are_changed(self) -> bool:
        return self._current_signature() != self._signature

    def restore(self) -> None:
        """Put the values back. If that fails, as after a kernel wrote to its input, they are `spoiled`."""
        try:
            if self.are_changed():
                for place, array in [*self.given.items(), *self.current().items()]:
                    if place in self._originals:
                        try_assign(array, self._originals[place])
            self.spoiled = self.are_changed()
        except RuntimeError:  # After some faults, a GPU refuses all further work.
            self.spoiled = True

    @contextmanager
    def varied(self, variation: Variation, seed: int) -> Iterator[None]:
        """A block in which `values` are those of `variation`. They are put back however it ends.

        New values are written in place, so that they reach closures and CUDA graphs, and defeat caches keyed
        on an array's identity. An array that cannot be written, or needs other strides, has a stand-in.
        """
        if not variation.operands:
            yield
            return
        current = self.current()
        try:
            new = variation.arrays(seed)
            finish(new.values())
        except CANNOT_WRITE as error:
            raise CannotVary from error
        in_place = [] if variation.layout else [(current[at], new[at], self._originals[at]) for at in new]
        with self.mending(current), overwritten(in_place) as written:
            stand_ins = {id(current[at]): new[at] for at in new if id(current[at]) not in written}
            with self._standing_in(stand_ins, current):
                yield

    @contextmanager
    def widened(self) -> Iterator[None]:
        """A block in which `values` have their library's widest floats. Raises `CannotVary` if all do."""
        current, wide = self.current(), dict[int, Array]()
        with suppress(*CANNOT_WRITE):
            for array in (x for x in current.values() if "float" in dtype_name(x)):
                library = library_of(array)
                if (new := library.cast(array, library.widest_float)).itemsize > array.itemsize > 1:
                    wide[id(array)] = new
        if not wide:
            raise CannotVary
        with self._standing_in(wide, current):
            yield

    @contextmanager
    def mending(self, before: Mapping[Place, Array]) -> Iterator[None]:
        """A block around one that changes the arrays `before`, of which a call may leave copies."""
        try:
            yield
        finally:
            for place, array in self.current().items():
                if before.get(place, array) is not array:
                    try_assign(array, before[place])

    @contextmanager
    def _standing_in(self, stand_ins: Mapping[int, Array], current: Mapping[Place, Array]) -> Iterator[None]:
        """A block in which `values` have these in the place of the `current` arrays with their ids."""
        given = self.values
        try:
            if stand_ins:
                self.values = with_arrays(given, {id(x): x for x in current.values()} | {**stand_ins})
        except CANNOT_WRITE as error:
            raise CannotVary from error
        try:
            yield
        finally:
            self.values = given

    def _current_signature(self) -> list[object]:
        """An object among the inputs may count its calls or fill a cache, but not change what it held."""
        current = self.current()
        sealed = [(at, at in self.given or summary(leaf)) for at, leaf in leaves(self.values, sealed=True)]
        return [sealed, [quick_summary(current.get(place)) for place in self.given]]


def _parts(found: Sequence[tuple[Place, object]]) -> dict[str, str]:
    parts: dict[str, str] = {}
    for place, each in found:
        if hasattr(place.numbers, "_fields"):
            # A named tuple of options may gain a field while the others keep their values.
            numbers = leaves([[number] for number in place.numbers])
            parts |= _parts(
                [(Place(Role.INPUT, place.path + at.path), summary(x[0, ...])) for at, x in numbers]
            )
        elif not isinstance(each, TypeName):
            name = str(place) if _PLAIN_PATH.fullmatch(place.path) else digest_of([place.path])[:8]
            parts[name] = digest_of([each])[:8]
    return parts
