"""Recording any `mlx.nn` block as a capture."""

import warnings
from typing import Any

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.capture.attention_trace import NotReplayable, RecordedAttention, replayable, same_values
from qsabench.capture.capture import Capture
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import LazyTensor
from qsabench.capture.trace import TracedCall, trace

# Consecutive linear layers that read the same input, such as q, k and v's, or a gate and its value.
LinearGroup = list[TracedCall]


def record(block: Any, /, *args: Any, **kwargs: Any) -> Capture:
    """Call `block(*args, **kwargs)` and return its activations and weights, for `save_capture`.

    Linear layers are named by their place around the attention: qkv, out, fc1 and fc2. Any others keep
    their names in the block. An attention that cannot be replayed is left out, with a warning.
    """
    calls = trace(lambda: block(*args, **kwargs))
    split = next((i for i, call in enumerate(calls) if call.kind == "scaled_dot_product_attention"), None)
    attention = RecordedAttention()
    if split is not None:
        try:
            attention = replayable(calls[split], calls[:split])
        except NotReplayable as reason:
            attention.note = f"q, k and v are left out, because the attention cannot be replayed: {reason}."
    if attention.note:
        warnings.warn(attention.note, stacklevel=2)

    tensors, settings = dict(attention.tensors), dict(attention.settings)
    for name, group in _named_groups(block, calls, split).items():
        x = group[0].arguments["x"]
        tensors[name] = x.reshape(-1, x.shape[-1])
        tensors[f"{name}.weight"] = mx.concatenate([_weight(call.arguments["layer"]) for call in group])
        if name == "qkv" and "v" in tensors and _is_interleaved(group, tensors["v"]):
            settings["qkv_layout"] = "interleaved"
    if not tensors:
        raise InputError("The block called no linear layer and no attention, so there is nothing to record.")
    stored = {name: LazyTensor.of(array) for name, array in tensors.items()}
    return Capture(type(block).__name__, stored, Recipe().changed(settings))


def _named_groups(block: Any, calls: list[TracedCall], split: int | None) -> dict[str, LinearGroup]:
    before, after = _groups(calls[: split or 0]), _groups(calls[split or 0 :])
    named = {}
    if len(before) == 1:
        named["qkv"] = before.pop()
    if split is not None and after:
        named["out"] = after.pop(0)
    if len(after) >= 2:
        hidden = after[-1][0].arguments["x"].shape[-1]
        feeds = sum(call.output.shape[-1] for call in after[-2]) in (hidden, 2 * hidden)
        returns = after[-1][0].output.shape[-1] == after[-2][0].arguments["x"].shape[-1]
        if feeds and (returns or len(after) == 2):
            named["fc1"], named["fc2"] = after.pop(-2), after.pop()
    paths = {id(layer): path for path, layer in getattr(block, "named_modules", list)()}
    for index, call in enumerate(call for group in before + after for call in group):
        named.setdefault(paths.get(id(call.arguments["layer"])) or f"linear{index}", [call])
    return named


def _groups(calls: list[TracedCall]) -> list[LinearGroup]:
    groups: list[LinearGroup] = []
    for call in calls:
        if call.kind != "linear":
            continue
        if groups and same_values(groups[-1][0].arguments["x"], call.arguments["x"]):
            groups[-1].append(call)
        else:
            groups.append([call])
    return groups


def _weight(layer: Any) -> mx.array:
    if "scales" not in layer:
        return mx.array(layer["weight"])
    parts = layer["weight"], layer["scales"], layer.get("biases")
    return mx.dequantize(*parts, group_size=layer.group_size, bits=layer.bits, mode=layer.mode)


def _is_interleaved(group: LinearGroup, v: mx.array) -> bool:
    """Whether one fused projection gives each head's q, k and v in turn."""
    output = group[0].output
    if len(group) > 1 or output.size != 3 * v.size or v.shape[1] == 1:
        return False
    return same_values(output.reshape(*v.shape[:2], 3, -1)[:, :, 2], v)
