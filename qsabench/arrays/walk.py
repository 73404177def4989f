"""The one walk that finds the arrays in inputs, outputs, states and closures.

`mx.eval` passes over dataclasses, generators and other objects without a word, and what it skips is never
computed. So everything is taken apart here, and what cannot be opened is reported.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, cast

import numpy as np

from qsabench.arrays import Array, is_array, library_of
from qsabench.arrays.code import NamedByCode
from qsabench.arrays.library import Unopened
from qsabench.arrays.members import PLAIN, Members, members, plain_members

_NUMBERS = (bool, int, float, complex, np.number, np.bool_)
CONSTANTS = (str, bytes, int, type(None))
# Work that is still to be done.
_DEFERRED = (Iterator, FunctionType, MethodType, partial)

# The keys, names and positions that lead from a value to one inside it.
Route = tuple[Any, ...]


class Role(Enum):
    """What is being walked. The value begins the name of each leaf."""

    INPUT = "inputs"
    OUTPUT = "output"
    STATE = "state"
    # All that a function can get at: its closure, the objects that it is bound to, and its globals.
    HELD = "held"


class Nth(NamedTuple):
    """A step to an item of a sequence, or to a value of a mapping whose key has no steady name."""

    number: int


@dataclass(frozen=True)
class Place:
    """Where a leaf stands, such as `step 2 output[0].scores`.

    `numbers` are the Python numbers that its array was made of, if any.
    """

    role: Role
    path: str = ""
    step: int = 1
    is_gradient: bool = False
    route: Route = field(default=(), compare=False, repr=False)
    numbers: tuple[Any, ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        lead = f"step {self.step} " if self.step > 1 else ""
        return lead + self.role.value + self.path + (".grad" if self.is_gradient else "")


# Arrays and constants by their place.
Leaves = Mapping[Place, Any]
_NAMED_KEYS: tuple[type, ...] = (*PLAIN, tuple, Enum, np.generic)


class NothingToEvaluate(Exception):
    """A function's outputs are not arrays."""


def leaves(value: Any, role: Role = Role.INPUT, sealed: bool = False) -> Iterator[tuple[Place, Any]]:
    """Everything in `value` that is no container. Numbers and lists of them become arrays.

    With `sealed`, only lists, tuples, mappings and dataclasses are opened.
    """
    for route, each, held in _walk(value, role, sealed):
        if held is not None:
            continue
        place = Place(role, "".join(map(_text, route)), route=route)
        if isinstance(each, (*_NUMBERS, tuple, list)):
            array = np.asarray(each)
            numbers = tuple(each) if isinstance(each, list) else each
            place = replace(place, numbers=numbers if isinstance(numbers, tuple) else (numbers,))
            each = repr(each) if array.dtype.hasobject else array
        if is_array(each) and role is not Role.INPUT:
            plain = library_of(each).plain(each)
            each = Unopened(type(each).__name__) if plain is None else plain
        if is_array(each) and (parts := library_of(each).unpacked(each)) is not None:
            for inner, part in leaves(parts, role):
                yield replace(place, path=place.path + inner.path), part
        else:
            yield place, each


def objects_in(value: Any, role: Role = Role.STATE, sealed: bool = False) -> Iterator[Any]:
    return (each for _, each, _ in _walk(value, role, sealed))


def arrays_in(value: Any, role: Role = Role.STATE, sealed: bool = False) -> list[Array]:
    """The arrays that `value` holds, each once."""
    return list({id(each): each for each in objects_in(value, role, sealed) if is_array(each)}.values())


def output_leaves(outputs: Any, step: int = 1) -> dict[Place, Any]:
    """The arrays and constants that a function returned. Anything that could hide work is refused."""
    for each in objects_in(outputs, Role.OUTPUT):
        if isinstance(each, _DEFERRED):
            raise NothingToEvaluate(f"an object of type {type(each).__name__}, which cannot be evaluated")
    found: dict[Place, Any] = {}
    for place, leaf in _with_masks(leaves(outputs, Role.OUTPUT)):
        has_no_value = not is_array(leaf) and cast(object, type(leaf).__repr__) is object.__repr__
        if isinstance(leaf, Unopened) or has_no_value:
            kind = leaf.kind if isinstance(leaf, Unopened) else type(leaf).__name__
            raise NothingToEvaluate(f"an object of type {kind}, which cannot be evaluated")
        place = replace(place, step=step)
        # The keys 1 and "1" give one path, and neither output may be lost.
        found[replace(place, path=f"{place.path}#{len(found)}") if place in found else place] = leaf
    if not any(map(is_array, found.values())):
        raise NothingToEvaluate("None" if outputs is None else "no arrays")
    return found


def state_leaves(state: Any) -> dict[Place, Array]:
    """The arrays and numbers in `state`, and the gradients that a backward pass has left on them."""
    found = {place: leaf for place, leaf in leaves(state, Role.STATE) if is_array(leaf)}
    with_gradients = {}
    for place, array in found.items():
        with_gradients[place] = array
        for inner, part in leaves(library_of(array).gradient(array), Role.STATE):
            if is_array(part):
                with_gradients[replace(place, path=place.path + inner.path, is_gradient=True)] = part
    return with_gradients


def unopened(value: Any, role: Role) -> list[str]:
    """The places and types of the objects in `value` that may hold arrays out of sight."""
    return [f"{place} ({leaf.kind})" for place, leaf in leaves(value, role) if isinstance(leaf, Unopened)]


class Routes:
    """The ways to the arrays of a value that has been walked. Inside the clock, nothing else is visited."""

    def __init__(self, role: Role, found: Iterable[tuple[Place, Any]] = ()) -> None:
        self._by_library, self._tree = _opens_by_library(role), dict[Any, Any]()
        self.learn(found)

    def learn(self, found: Iterable[tuple[Place, Any]]) -> None:
        for place, leaf in found:
            if is_array(leaf) and not place.numbers:
                branch = self._tree
                for step in place.route:
                    branch = branch.setdefault(step, {})

    def gather(self, value: Any, kinds: tuple[type, ...], into: list[Array]) -> list[Array]:
        """Add the arrays of these `kinds` to `into`."""
        waiting = [(value, self._tree)]
        for each, branch in waiting:
            if isinstance(each, kinds):
                into.append(each)
            elif branch and (held := members(each, self._by_library)):
                ordered = held if isinstance(held, list | tuple) else None
                for step, below in branch.items():
                    if type(step) is Nth:
                        ordered = ordered or list(held.values())  # type: ignore[union-attr]
                        if step.number < len(ordered):
                            waiting.append((ordered[step.number], below))
                    elif ordered is not held:
                        waiting.append((held.get(step), below))  # type: ignore[union-attr]
        return into


def _walk(root: Any, role: Role, sealed: bool = False) -> Iterator[tuple[Route, Any, Members | None]]:
    """Each value with its route and its members, depth first and to any depth."""
    # Holding what was seen keeps its id from being used again.
    seen: dict[int, Any] = {}
    waiting: deque[tuple[Route | None, Any]] = deque([((), root)])
    code = NamedByCode()
    while waiting:
        route, value = waiting.pop()
        if route is None:
            del seen[id(value)]
        elif id(value) not in seen:
            yield route, value, (held := _members(value, role, sealed))
            if held is not None or role is Role.HELD:
                seen[id(value)] = value
            if role is Role.HELD:
                found = [*held.keys(), *held.values()] if isinstance(held, Mapping) else list(held or ())
                waiting += [((), each) for each in found if type(each) not in PLAIN]
                # Code is only followed so far, so the nearest comes first.
                waiting.extendleft(((), each) for each in code.reached_from(value) if type(each) not in PLAIN)
            elif held is not None:
                if _opens_by_library(role) and plain_members(value) is not None:
                    # It may stand in several places of the outputs. Only inside itself is it passed over.
                    waiting.append((None, value))
                waiting += reversed([((*route, step), each) for step, each in _steps(held, sealed)])


def _members(value: Any, role: Role, sealed: bool) -> Members | None:
    if type(value) is Unopened or _is_numbers(value):
        return None
    if sealed:
        return plain_members(value)
    if is_array(value):
        return list(value.flat) if isinstance(value, np.ndarray) and value.dtype == object else None
    return members(value, _opens_by_library(role))


def _steps(held: Members, sealed: bool) -> Iterator[tuple[Any, Any]]:
    if not isinstance(held, Mapping):
        yield from ((Nth(number), each) for number, each in enumerate(held))
        return
    for number, (key, each) in enumerate(held.items()):
        # An optimiser's keys may be its parameters themselves, whose text says nothing of their place.
        yield key if sealed or isinstance(key, _NAMED_KEYS) else Nth(number), each
        if not sealed and not isinstance(key, _NAMED_KEYS) and not is_array(key) and members(key):
            yield f"<key {number}>", Unopened(type(key).__name__)


def _opens_by_library(role: Role) -> bool:
    """A state is all of an object, such as a torch module's buffers too."""
    return role in (Role.INPUT, Role.OUTPUT)


def _text(step: Any) -> str:
    return f"[{step.number}]" if type(step) is Nth else f".{step}"


def _is_numbers(value: Any) -> bool:
    if not issubclass(type(value), tuple | list) or not value:
        return False
    return all(issubclass(kind, _NUMBERS) for kind in set(map(type, value)))


def _with_masks(found: Iterator[tuple[Place, Any]]) -> Iterator[tuple[Place, Any]]:
    """A masked array's mask is an output too, and what lies under it is not."""
    for place, leaf in found:
        if isinstance(leaf, np.ma.MaskedArray) and not leaf.dtype.names and leaf.mask.any():
            yield place, np.asarray(leaf.filled(0))
            yield replace(place, path=f"{place.path}.mask"), np.ma.getmaskarray(leaf)
        else:
            yield place, leaf
