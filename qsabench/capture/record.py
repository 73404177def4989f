"""Recording any `mlx.nn` block as a capture."""

import copy
import warnings
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from qsabench.base.errors import InputError
from qsabench.capture import linears
from qsabench.capture.attention_trace import NotReplayable, RecordedAttention, replayable
from qsabench.capture.capture import Capture
from qsabench.capture.layout import LINEARS
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import LazyTensor
from qsabench.capture.trace import ATTENTION, TracedCall, trace

NO_ATTENTION = "The block never calls mx.fast.scaled_dot_product_attention, so there is no q, k or v."


def record(block: Any, /, *args: Any, **kwargs: Any) -> Capture:
    """Call `block(*args, **kwargs)` and return its activations and weights, for `save_capture`.

    Linear layers are named by their place around the attention: qkv, out, fc1 and fc2. Any others keep
    their names in the block. What a capture cannot describe gives a warning, now and in every result.
    """
    inputs = [copy.copy(x) for x in dict(tree_flatten([args, kwargs])).values() if isinstance(x, mx.array)]
    calls = trace(lambda: block(*args, **kwargs))
    split = next((i for i, call in enumerate(calls) if call.kind == ATTENTION), None)
    found = _attention(calls, split, inputs)

    tensors, settings = dict(found.tensors), dict(found.settings)
    groups = linears.named_groups(block, calls, split, found.sources)
    for name, group in groups.items():
        x = group[0].arguments["x"]
        tensors[name] = x.reshape(-1, x.shape[-1])
        if name == "qkv":
            tensors["qkv.weight"], settings["qkv_layout"] = linears.qkv_weight(group, found)
        else:
            tensors[f"{name}.weight"] = linears.weight(group)
    if not tensors:
        reason = " ".join(found.gaps) or "The block called no linear layer and no attention."
        raise InputError(f"{type(block).__name__} has nothing to record. {reason}")
    if biased := [
        name for name in LINEARS if any("bias" in c.arguments["layer"] for c in groups.get(name, []))
    ]:
        found.remarks.append(
            f"Matmul benchmarks leave out the biases of {', '.join(biased)}, which are not saved."
        )
    match list(kinds := linears.quantisations(groups[name] for name in LINEARS if name in groups)):
        case [("affine", bits, group_size)]:
            settings |= {"weight_bits": bits, "weight_group_size": group_size}
        case _ if any(kinds):
            found.gaps.append(
                "The layers are quantised in several ways, or not in MLX's affine one. Their weights are "
                "saved decoded, so a benchmark's control is not the model's own matmul."
            )
    for gap in found.gaps:
        warnings.warn(gap, stacklevel=2)
    settings |= {"gaps": " ".join(found.gaps) or None, "remarks": " ".join(found.remarks) or None}
    stored = {name: LazyTensor.of(array) for name, array in tensors.items()}
    return Capture(type(block).__name__, stored, Recipe().changed(settings))


def _attention(calls: list[TracedCall], split: int | None, inputs: list[mx.array]) -> RecordedAttention:
    if split is None:
        by_hand = any(call.kind == "softmax" for call in calls)
        return RecordedAttention(gaps=[NO_ATTENTION] if by_hand else [])
    try:
        found = replayable(calls[split], calls[:split], inputs)
    except NotReplayable as reason:
        gap = f"q, k and v are left out, because the attention cannot be replayed: {reason}."
        found = RecordedAttention(gaps=[gap])
    if (count := sum(call.kind == ATTENTION for call in calls)) > 1:
        found.gaps.append(
            f"Only the first of {count} attentions is recorded. For another, record the module that holds it "
            "(--block PATH)."
        )
    return found
