"""Finding q, k and v as they were before norm and RoPE, and checking that they reproduce the attention."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from qsabench.capture.capture import Capture
from qsabench.capture.layout import OPERANDS
from qsabench.capture.preparation import attend, prepare
from qsabench.capture.recipe import Recipe
from qsabench.capture.stored import LazyTensor
from qsabench.capture.trace import TracedCall


class NotReplayable(Exception):
    """The block's attention is not one that a capture can describe."""


@dataclass
class RecordedAttention:
    """What a capture keeps of an attention call. `note` tells the user what could not be kept."""

    tensors: dict[str, mx.array] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    note: str | None = None


def replayable(attention: TracedCall, earlier: list[TracedCall]) -> RecordedAttention:
    """Tensors and settings from which a replay gives the output of `attention`."""
    given = attention.arguments
    if given["q"].shape[0] != 1 or given["q"].shape[2] != given["k"].shape[2]:
        raise NotReplayable("it is not self-attention over one sequence")
    settings = {"scale": float(given["scale"]), "causal": _is_causal(given.get("mask"), given["q"].shape[2])}
    operands = {name: given[name][0].swapaxes(0, 1) for name in OPERANDS}

    traced = RecordedAttention(dict(operands), dict(settings))
    for name in ("q", "k"):
        _undo_rope(name, traced, earlier)
        _undo_norm(name, traced, earlier)
    if _replays(traced, attention.output):
        if "rope_width" not in traced.settings and any(call.kind == "rope" for call in earlier):
            traced.note = (
                "q and k are saved after their RoPE, because more follows it than a capture describes."
            )
        return traced
    note = "q and k are saved as the attention received them: their norm or RoPE has another form."
    direct = RecordedAttention(operands, settings, note)
    if _replays(direct, attention.output):
        return direct
    raise NotReplayable("a replay does not give its output")


def same_values(a: mx.array, b: mx.array) -> bool:
    return a.size == b.size and bool(mx.array_equal(a.reshape(-1), b.reshape(-1)))


def _is_causal(mask: mx.array | str | None, tokens: int) -> bool:
    if not isinstance(mask, mx.array):
        return mask == "causal"
    allowed = mask if mask.dtype == mx.bool_ else mask == 0
    if mx.all(allowed):
        return False
    if mx.all(allowed == mx.tri(tokens, tokens, 0, mx.bool_)):
        return True
    raise NotReplayable("its mask is neither causal nor empty (a sliding window needs fewer tokens)")


def _producer(
    operand: mx.array, kind: str, argument: str, calls: list[TracedCall]
) -> tuple[TracedCall, mx.array] | None:
    """The last call of `kind` that returned `operand`, and that call's input, laid out as `operand` is."""
    tokens, heads, width = operand.shape
    for call in reversed(calls):
        if call.kind == kind and call.output.shape[-1] == width:
            if same_values(call.output, operand):
                return call, call.arguments[argument].reshape(operand.shape)
            if same_values(call.output, operand.swapaxes(0, 1)):
                return call, call.arguments[argument].reshape(heads, tokens, width).swapaxes(0, 1)
    return None


def _undo_rope(name: str, found: RecordedAttention, calls: list[TracedCall]) -> None:
    if source := _producer(found.tensors[name], "rope", "a", calls):
        call, found.tensors[name] = source
        given = call.arguments
        found.settings |= {
            "rope_base": None if given.get("base") is None else float(given["base"]),
            "rope_width": int(given["dims"]),
            "rope_pairing": "interleaved" if given["traditional"] else "half",
            "rope_scale": float(given["scale"]),
            "rope_offset": int(given["offset"]),
        }
        if given.get("freqs") is not None:
            found.tensors["rope_freqs"] = given["freqs"]


def _undo_norm(name: str, found: RecordedAttention, calls: list[TracedCall]) -> None:
    if source := _producer(found.tensors[name], "rms_norm", "x", calls):
        call, x = source
        weight = call.arguments["weight"]
        found.tensors[name] = x
        found.tensors[f"{name}_norm"] = mx.ones(x.shape[-1], x.dtype) if weight is None else weight
        found.settings["norm_eps"] = float(call.arguments["eps"])


def _replays(found: RecordedAttention, expected: mx.array) -> bool:
    """Whether a replay gives `expected`. If so, `found` also gains the RoPE tables, for other frameworks."""
    stored = {name: LazyTensor.of(array) for name, array in found.tensors.items()}
    capture = Capture("the block", stored, Recipe().changed(found.settings))
    preparation = capture.preparation()
    q, k, v = (prepare(name, capture[name], preparation) for name in OPERANDS)
    output = attend(q, k, v, capture.scale, capture.recipe.causal)
    # The block may have given MLX other strides or an explicit mask, which can select another kernel.
    error = mx.abs(output.astype(mx.float32) - expected).max()
    if not error <= max(2 * float(mx.finfo(expected.dtype).eps), 1e-5) * mx.abs(expected).max():
        return False
    if preparation.rope:
        found.tensors |= {"rope_cos": preparation.rope.cos, "rope_sin": preparation.rope.sin}
    return True
