"""Choosing, among tuned shapes, the one that stands for another."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from qsabench.tables.keys import Shape

TextValues = tuple[tuple[str, str], ...]


@dataclass
class _Node:
    """Shapes that agree so far. `key` is the first of theirs in the order of text, which settles ties."""

    key: str
    children: dict[float, "_Node"] = field(default_factory=dict)

    @cached_property
    def values(self) -> list[float]:
        return sorted(self.children)

    def nearest(self, wanted: float) -> "_Node":
        above = bisect_left(self.values, wanted)
        around = self.values[max(above - 1, 0) : above + 1]
        return self.children[min(around, key=lambda value: (abs(value - wanted), self.children[value].key))]

    def at_least(self, wanted: float) -> "_Node":
        return self.children[self.values[min(bisect_left(self.values, wanted), len(self.values) - 1)]]


class ShapeIndex:
    """Shapes by key, all with the same axes in the same order."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self._roots: dict[TextValues, _Node] = {}
        for key in sorted(shapes):
            texts, numbers = _split(shapes[key])
            node = self._roots.setdefault(texts, _Node(key))
            for number in numbers:
                node = node.children.setdefault(number, _Node(key))

    def choose(self, shape: Shape) -> str | None:
        """The key for `shape`, or None if no shape here has the same text values.

        Each number but the last goes to the nearest tuned one. The last goes to the smallest that is not
        below it, or else to the largest.
        """
        texts, numbers = _split(shape)
        if (node := self._roots.get(texts)) is None:
            return None
        for number in numbers[:-1]:
            node = node.nearest(number)
        return (node.at_least(numbers[-1]) if numbers else node).key


def _split(shape: Shape) -> tuple[TextValues, list[float]]:
    texts = tuple((name, value) for name, value in shape.items() if isinstance(value, str))
    return texts, [value for value in shape.values() if not isinstance(value, str)]
