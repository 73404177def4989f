"""How far rounding alone moves a model's outputs. The default tolerance follows from that."""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from qsabench.arrays import dtype_name, is_array, is_float
from qsabench.arrays.mlx_compile import uncompiled
from qsabench.arrays.tree import Leaves
from qsabench.case.tolerance import Tolerance
from qsabench.checks.numerics import Numerics, compare
from qsabench.checks.precision import coarsest
from qsabench.machine.backend import active_backend, may_use_tf32
from qsabench.models.calls import Around, ModuleCall
from qsabench.models.phases import Phase
from qsabench.models.variant import Variant

# Half the gap above 1 in 16 bits, which moves a value to its neighbour. float32 also accumulates in its own
# precision, and so errs by many of its steps.
_STEPS = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-18}
# How many times the disturbed model's error a patch may have, on average and in its worst row.
_MARGIN, _WORST_MARGIN = 2, 4
# However unstable a model is, an error beyond these is not put down to rounding.
_MOST_KL, _MOST_RMS = 0.1, 2**-3
_PIECE = 2**21


def rounding_step(dtype: str) -> float:
    """TF32 has as many bits as float16."""
    return _STEPS.get("float16" if may_use_tf32(active_backend(), dtype) else dtype, 0.0)


def of_pieces(function: Callable[[mx.array, int], mx.array], array: mx.array) -> list[mx.array]:
    """`function` of each flat piece and its start. On whole logits, its temporaries could take gigabytes."""
    flat, found = array.reshape(-1), []
    for start in range(0, flat.size or 1, _PIECE):
        found.append(function(flat[start : start + _PIECE], start))
        if flat.size > _PIECE:
            # Under `mx.vmap` nothing can be evaluated.
            with suppress(ValueError):
                mx.eval(found[-1])
    return found


def disturbing(sign: int) -> Around:
    """Moves each float that a module returns by one rounding step. `sign` flips the directions."""
    seeds = count()

    def stepped(piece: mx.array, _: int) -> mx.array:
        step = sign * rounding_step(dtype_name(piece))
        up = mx.random.bernoulli(shape=piece.shape, key=mx.random.key(next(seeds)))
        return (piece * mx.where(up, 1 + step, 1 - step)).astype(piece.dtype)

    def moved(value: Any) -> Any:
        if not isinstance(value, mx.array) or not rounding_step(dtype_name(value)):
            return value
        return mx.concatenate(of_pieces(stepped, value)).reshape(value.shape)

    def around(call: ModuleCall) -> Any:
        returned = call.proceed()
        return tree_map(moved, returned) if type(returned) in (mx.array, tuple, list, dict) else returned

    return around


def disturbed_outputs(phase: Phase, variant: Variant) -> list[Leaves]:
    """In both directions, so that a near tie, such as one between two experts, is tipped in one of them."""
    found = []
    for sign in (1, -1):
        with uncompiled(), phase.from_the_start():
            found.append(phase.outputs(variant.watched(disturbing(sign))))
    return found


def tolerance_for(clean: Leaves, disturbed: list[Leaves], are_logits: bool) -> Tolerance | None:
    """None where the dtypes' defaults have to do, as for outputs that are not floats."""
    floats = {path: leaf for path, leaf in clean.items() if is_array(leaf) and is_float(leaf)}
    if not floats:
        return None

    def errors(tolerance: Tolerance) -> list[Numerics]:
        return [compare(floats, {path: each[path] for path in floats}, tolerance) for each in disturbed]

    if are_logits:
        found = errors(unlimited(are_logits))
        kl, worst = (max(getattr(each, name) or 0 for each in found) for name in ("kl", "worst_kl"))
        return Tolerance(kl=min(_MARGIN * kl, _MOST_KL), worst_kl=_WORST_MARGIN * worst)
    scale, most = 1.0, _MOST_RMS / coarsest(floats.values()).rms
    while scale < most and any(each.problem for each in errors(Tolerance(scale=scale / _MARGIN))):
        scale = min(2 * scale, most)
    return Tolerance(scale=scale)


def unlimited(are_logits: bool) -> Tolerance:
    """It has the errors measured, and stops only a NaN or another shape."""
    return Tolerance(kl=math.inf) if are_logits else Tolerance(max_abs=math.inf)
