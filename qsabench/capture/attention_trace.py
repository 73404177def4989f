"""Describing a block's attention as a capture does, and saying what that leaves out."""

from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from qsabench.arrays import dtype_name
from qsabench.capture.preparation import OPERANDS, attend, head_major
from qsabench.capture.recovery import Proof, Recovery, rounding_limit
from qsabench.capture.sources import OperandSource
from qsabench.capture.trace import TracedCall

_AS_RECEIVED = (
    "q and k are saved as the attention received them: their norm, RoPE or cast has a form that a capture "
    "cannot describe, so benchmarks leave that work out."
)
_HIDDEN = -9000


class NotReplayable(Exception):
    """The block's attention is not one that a capture can describe."""


@dataclass
class RecordedAttention:
    """What a capture keeps of an attention call. `gaps` and `remarks` are as in `Recipe`."""

    tensors: dict[str, mx.array] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, OperandSource] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def replayable(attention: TracedCall, earlier: list[TracedCall], inputs: list[mx.array]) -> RecordedAttention:
    """Tensors and settings from which a replay gives the output of `attention`."""
    given = attention.arguments
    if given["q"].shape[0] != 1:
        raise NotReplayable("it has a batch, and a capture holds one sequence (--row N chooses one)")
    if given["q"].shape[2] != given["k"].shape[2]:
        raise NotReplayable("it is not self-attention over one sequence")
    scale, causal = float(given["scale"]), _is_causal(given.get("mask"), given["q"].shape[2])
    received = {name: given[name][0].swapaxes(0, 1) for name in OPERANDS}
    operands = _without_repeated_heads(received)
    q, k, v = map(head_major, operands.values())
    # The block may have given MLX other strides or an explicit mask, which can select another kernel.
    error = mx.abs(attend(q, k, v, scale, causal).astype(mx.float32) - attention.output).max()
    if not error <= rounding_limit(attention.output.dtype) * mx.abs(attention.output).max():
        raise NotReplayable("a replay does not give its output")

    found = RecordedAttention(dict(operands), {"scale": scale, "causal": causal})
    if operands is not received:
        found.remarks.append("The block repeats k and v for each query head. They are saved once, as groups.")
    recovery = Recovery(operands, earlier, inputs)
    if proof := recovery.proof() if q.dtype == k.dtype else None:
        _adopt(proof, found)
    else:
        found.gaps.append(_AS_RECEIVED)
    if source := recovery.source_of_v():
        found.sources["v"] = source
    else:
        found.gaps.append("v is saved as the attention received it, which is not as a projection gave it.")
    return found


def _adopt(proof: Proof, found: RecordedAttention) -> None:
    found.tensors |= proof.tensors
    found.settings |= proof.settings
    found.sources |= proof.sources
    late = [name for name, source in proof.sources.items() if not source.original]
    if late and not proof.settings:
        found.gaps.append(_AS_RECEIVED)
    elif late:
        found.gaps.append(
            f"The block changes {' and '.join(late)} after the projection in a way that a capture cannot "
            "describe, such as a LayerNorm or a norm across heads. Benchmarks start after that step."
        )
    ours, theirs = dtype_name(proof.tensors["q"]), dtype_name(proof.sources["q"].array)
    if ours != theirs and not late:
        found.gaps.append(
            f"The block projects q and k in {theirs} and attends in {ours}. A capture has one dtype, so they "
            f"are saved in {ours} and benchmarks leave out the cast."
        )
    if proof.fitted:
        found.remarks.append("The block's RoPE tables were not seen, so they are fitted to its q and k.")
    if proof.error:
        found.remarks.append(
            f"The control rounds differently from the block, by {proof.error:.1e} of the rms of q and k."
        )


def _without_repeated_heads(operands: dict[str, mx.array]) -> dict[str, mx.array]:
    """Undo `mx.repeat` on grouped heads, which MLX's attention takes as they are."""
    heads = operands["k"].shape[1]
    for copies in (n for n in range(heads, 1, -1) if heads % n == 0):
        once = {name: operands[name][:, ::copies] for name in "kv"}
        if all(mx.array_equal(mx.repeat(x, copies, axis=1), operands[name]) for name, x in once.items()):
            return operands | once
    return operands


def _is_causal(mask: mx.array | str | None, tokens: int) -> bool:
    if not isinstance(mask, mx.array):
        return mask == "causal"
    # A mask may hide a position by a large number, in place of infinity.
    if mask.dtype != mx.bool_ and mx.any((mask != 0) & (mask > _HIDDEN)):
        raise NotReplayable("it adds scores of its own, as latent attention and position biases do")
    allowed = mask if mask.dtype == mx.bool_ else mask == 0
    if mx.all(allowed):
        return False
    if mx.all(allowed == mx.tri(tokens, tokens, 0, mx.bool_)):
        return True
    raise NotReplayable("its mask is neither causal nor empty (a sliding window needs fewer tokens)")
