"""How far rounding alone moves a model's outputs. The default tolerance follows from that."""

import math
from functools import partial
from itertools import count
from typing import Any

import mlx.core as mx

from qsabench.arrays import dtype_name, is_array, is_float
from qsabench.arrays.walk import Leaves
from qsabench.case.tolerance import Tolerance
from qsabench.checks.numerics import compare
from qsabench.checks.precision import coarsest
from qsabench.machine.backend import active_backend, may_use_tf32
from qsabench.models.calls import Around, ModuleCall, floats_in, has_values, with_floats

# Half the gap above 1 in 16 bits, which moves a value to its neighbour. float32 also accumulates in its own
# precision, and so errs by many of its steps.
_STEPS = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-18}
# How many times the disturbed model's error a patch may have. KL grows with the square of an error, so it
# gets more, on average and in its worst row.
_SCALE_MARGIN, _MARGIN, _WORST_MARGIN = 2, 4, 8
# However unstable a model is, an error beyond these is not put down to rounding.
_MOST_KL, _MOST_RMS = 0.1, 2**-3
_PIECE = 2**23


def rounding_step(dtype: str) -> float:
    """TF32 has as many bits as float16."""
    return _STEPS.get("float16" if may_use_tf32(active_backend(), dtype) else dtype, 0.0)


def disturbing() -> Around:
    """Moves each float that a module returns by one rounding step, in a random direction."""
    seeds = count()

    def stepped(piece: mx.array) -> mx.array:
        step = rounding_step(dtype_name(piece))
        up = mx.random.bernoulli(shape=piece.shape, key=mx.random.key(next(seeds)))
        return (piece * mx.where(up, 1 + step, 1 - step)).astype(piece.dtype)

    def moved(array: mx.array) -> mx.array:
        flat, pieces = array.reshape(-1), []
        for start in range(0, flat.size, _PIECE):
            pieces.append(stepped(flat[start : start + _PIECE]))
            # On whole logits, the temporaries could take gigabytes.
            if flat.size > _PIECE:
                has_values(pieces[-1:])
        return mx.concatenate(pieces).reshape(array.shape)

    def around(call: ModuleCall) -> Any:
        returned = call.proceed()
        return with_floats(returned, map(moved, floats_in(returned)))

    return around


def tolerance_for(clean: Leaves, rounded: Leaves, are_logits: bool) -> Tolerance | None:
    """Limits that leave room above the errors of `rounded`. None for outputs that are not floats."""
    floats = {path: leaf for path, leaf in clean.items() if is_array(leaf) and is_float(leaf)}
    if not floats:
        return None
    errors = partial(compare, floats, {path: rounded[path] for path in floats})
    if are_logits:
        found = errors(unlimited(are_logits))
        kl, worst = found.kl or 0, found.worst_kl or 0
        return Tolerance(kl=min(_MARGIN * kl, _MOST_KL), worst_kl=_WORST_MARGIN * worst)
    scale, most = 1.0, _MOST_RMS / coarsest(floats.values()).rms
    while scale < most and errors(Tolerance(scale=scale / _SCALE_MARGIN)).problem:
        scale = min(2 * scale, most)
    return Tolerance(scale=scale)


def widened(ours: Leaves, theirs: Leaves, are_logits: bool) -> Tolerance:
    """Limits with room above a difference that is known to be no fault."""
    found = compare(ours, theirs, unlimited(are_logits))
    if are_logits:
        return Tolerance(kl=_MARGIN * (found.kl or 0), worst_kl=_MARGIN * (found.worst_kl or 0))
    return Tolerance(max_abs=_SCALE_MARGIN * (found.max_abs or 0))


def unlimited(are_logits: bool) -> Tolerance:
    """It has the errors measured, and stops only a NaN or another shape."""
    return Tolerance(kl=math.inf) if are_logits else Tolerance(max_abs=math.inf)
