"""Reading the work that MLX has put off, from its drawing of the graph."""

import io
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import mlx.core as mx

_LINE = re.compile(r'^(?:\{ \d+ \[label ="(.*)".*|"(\w+)" -> \d+|\d+ -> "(\w+)")$', re.MULTILINE)


class Operation(NamedTuple):
    """One step of a graph. Its arrays are named in the order in which they appear."""

    label: str
    inputs: list[str]
    outputs: list[str]


def operations(*groups: Iterable[mx.array]) -> list[Operation]:
    """The operations behind the groups' arrays, and a last one whose inputs end with their names.

    Equal work gives equal lists. Naming the arrays by keyword would fail from 1,025 of them on.
    """
    mx.export_to_dot(drawing := io.StringIO(), mx.depends(mx.array(0), list(chain(*groups))))
    found = []
    # An operation's edges follow it. Its address would not do, since compiled functions reuse theirs.
    for label, source, end in _LINE.findall(drawing.getvalue()):
        if label:
            found.append(Operation(label, [], []))
        else:
            (found[-1].inputs if source else found[-1].outputs).append(source or end)
    return found


def never_computed(arrays: Sequence[mx.array], needed: Sequence[mx.array]) -> list[bool]:
    """For each of `arrays`, whether it would still be waiting once those that are `needed` were done."""
    *steps, last = operations(arrays, needed)
    sources, nodes = {name: each.inputs for each in steps for name in each.outputs}, last.inputs[1:]
    reached, waiting = set[str](), nodes[len(arrays) :]
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += sources.get(node, [])
    return [node in sources and node not in reached for node in nodes[: len(arrays)]]
