"""Reading the work that MLX has put off, from its drawing of the graph."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

_LINE = re.compile(r'^(?:\{ \d+ \[label ="(.*)".*|"(\w+)" -> \d+|\d+ -> "(\w+)")$', re.MULTILINE)


class Operation(NamedTuple):
    """Its arrays are named in the order in which they appear."""

    label: str
    inputs: list[str]
    outputs: list[str]


def operations(outputs: Sequence[mx.array], named: Mapping[str, mx.array]) -> list[Operation]:
    """Those behind `outputs` and `named`. Equal work on the same named arrays gives equal lists."""
    mx.export_to_dot(drawing := io.StringIO(), *outputs, **named)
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
    # One array can be listed twice, and then shows under one of its names. A view of each has its own.
    views = {f"view{at}": mx.stop_gradient(array) for at, array in enumerate([*arrays, *needed])}
    sources = {name: each.inputs for each in operations([], views) for name in each.outputs}
    nodes = [sources[name][0] for name in views]
    reached, waiting = set[str](), nodes[len(arrays) :]
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.add(node)
            waiting += sources.get(node, [])
    return [node in sources and node not in reached for node in nodes[: len(arrays)]]
