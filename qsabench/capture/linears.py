"""Giving a block's linear layers their standard names, by what they feed and where they stand."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.capture.attention_trace import RecordedAttention
from qsabench.capture.preparation import OPERANDS
from qsabench.capture.sources import OperandSource
from qsabench.capture.trace import TracedCall

# Consecutive linear layers that read the same input, such as q, k and v's, or a gate and its value.
LinearGroup = list[TracedCall]


def named_groups(
    block: Any, calls: list[TracedCall], split: int | None, sources: Mapping[str, OperandSource]
) -> dict[str, LinearGroup]:
    """The linear layers by standard name. The attention is `calls[split]`, fed by `sources`."""
    before, after = _groups(calls[: split or 0]), _groups(calls[split or 0 :])
    named, tokens = {}, math.inf if split is None else _rows_of(calls[split].output.swapaxes(1, 2)[:, :, 0])
    # Of a block's several streams of tokens, such as a picture's and a text's, the long one has the work.
    rows = [_rows_of(group[0].arguments["x"]) for group in after]
    longest = max((each for each in rows if each <= tokens), default=0)
    others = [group for group, each in zip(after, rows, strict=True) if each != longest]
    after = [group for group, each in zip(after, rows, strict=True) if each == longest]
    feeding = [group for group in before if any(s.call in group for s in sources.values())] or before
    if len(feeding) > 1 and longest < tokens:
        feeding = [group for group in feeding if _rows_of(group[0].arguments["x"]) == longest]
    if len(feeding) == 1:
        named["qkv"] = before.pop(before.index(feeding[0]))
    if split is not None and after:
        # A gate or a modulation may be computed between the attention and its output layer.
        attended = calls[split].output.swapaxes(1, 2)
        readers = (i for i, group in enumerate(after) if _same_values(group[0].arguments["x"], attended))
        named["out"] = after.pop(next(readers, 0))
    if len(after) >= 2:
        hidden = after[-1][0].arguments["x"].shape[-1]
        feeds = sum(call.output.shape[-1] for call in after[-2]) in (hidden, 2 * hidden)
        returns = after[-1][0].output.shape[-1] == after[-2][0].arguments["x"].shape[-1]
        if feeds and (returns or len(after) == 2):
            named["fc1"], named["fc2"] = after.pop(-2), after.pop()
    paths = {id(layer): path for path, layer in getattr(block, "named_modules", list)()}
    for index, call in enumerate(call for group in before + after + others for call in group):
        named.setdefault(paths.get(id(call.arguments["layer"])) or f"linear{index}", [call])
    return named


def weight(group: LinearGroup) -> mx.array:
    return mx.concatenate([_decoded(call.arguments["layer"]) for call in group])


def quantisations(groups: Iterable[LinearGroup]) -> set[tuple[str, int, int] | None]:
    """The mode, bits and group size of each of these layers, or None for one that is not quantised."""
    layers = [call.arguments["layer"] for group in groups for call in group]
    return {(each.mode, each.bits, each.group_size) if "scales" in each else None for each in layers}


def qkv_weight(group: LinearGroup, attention: RecordedAttention) -> tuple[mx.array, str]:
    """The weight and its `qkv_layout`. Rows that are in neither layout are put in the order q, k, v."""
    whole, rows = weight(group), _rows(group, attention.sources)
    if "v" in rows and len(group) == 1 and (heads := attention.tensors["v"].shape[1]) > 1:
        last = np.array_split(np.arange(whole.shape[0]), heads)
        if np.array_equal(rows["v"], np.concatenate([part[-rows["v"].size // heads :] for part in last])):
            return whole, "interleaved"
    if len(rows) == len(OPERANDS) and sum(part.size for part in rows.values()) == whole.shape[0]:
        return whole[mx.array(np.concatenate([rows[name] for name in OPERANDS]))], "thirds"
    return whole, "thirds"


def _rows(group: LinearGroup, sources: Mapping[str, OperandSource]) -> dict[str, Any]:
    """The rows of the group's joined weight that gave each operand, where that is known."""
    rows, start = {}, 0
    for call in group:
        for name, source in sources.items():
            if source.call is call and source.array.shape[1] == call.output.shape[-1]:
                rows[name] = start + source.columns.reshape(-1)
        start += call.output.shape[-1]
    return rows


def _groups(calls: list[TracedCall]) -> list[LinearGroup]:
    groups: list[LinearGroup] = []
    for call in calls:
        if call.kind != "linear":
            continue
        if groups and _same_values(groups[-1][0].arguments["x"], call.arguments["x"]):
            groups[-1].append(call)
        else:
            groups.append([call])
    return groups


def _rows_of(x: mx.array) -> int:
    return math.prod(x.shape[:-1])


def _same_values(a: mx.array, b: mx.array) -> bool:
    return a.size == b.size and bool(mx.array_equal(a.reshape(-1), b.reshape(-1)))


def _decoded(layer: Any) -> mx.array:
    if "scales" not in layer:
        return mx.array(layer["weight"])
    parts = layer["weight"], layer["scales"], layer.get("biases")
    return mx.dequantize(*parts, group_size=layer.group_size, bits=layer.bits, mode=layer.mode)
