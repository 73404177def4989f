"""How far one run is from the control's, at each step and in its result."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qsabench.arrays import converted
from qsabench.case.tolerance import Tolerance
from qsabench.checks.difference import difference
from qsabench.checks.failure import fail
from qsabench.checks.numerics import Numerics, compare
from qsabench.lossy.records import Apart
from qsabench.lossy.trajectory import Step, Trajectory
from qsabench.result.quality import ArrayQuality, worst_of
from qsabench.result.warnings import listed

# It stands for the error against an output of zeros, since JSON has no infinity.
HUGE_ERROR = 1e30


def judged_result(control: Trajectory, other: Trajectory, tolerance: Tolerance) -> Numerics:
    """A result in another precision is as good."""
    alike = {place: converted(array, control.result[place]) for place, array in other.result.items()}
    return compare(control.result, alike, tolerance)


def apart(control: Trajectory, other: Trajectory, seed: int, limits: Tolerance) -> tuple[Apart, Numerics]:
    """Raises `Failed` for other shapes, and for a NaN or an infinity that the control lacks."""
    if len(other.steps) != len(control.steps):
        counts = f"{len(other.steps):,} steps in place of {len(control.steps):,}"
        raise fail("mismatch", f"With seed {seed}, the patched model yields {counts}.")
    pairs = list(zip(control.steps, other.steps, strict=True))
    errors = [_errors(*pair, f"At step {at} with seed {seed}") for at, pair in enumerate(pairs, 1)]
    by_array, (ours, theirs) = {}, pairs[-1]
    for name in dict.fromkeys(name for step in errors for name in step):
        figures = _of_result(ours[name], theirs[name]) if name in ours else {}
        by_step = [step.get(name) for step in errors]
        by_array[name] = ArrayQuality(by_step=by_step, relative_rmse=by_step[-1] or 0.0, **figures)
    numerics, worst = judged_result(control, other, limits), worst_of([by_array[name] for name in ours])
    result = worst.model_copy(update={"kl": numerics.kl, "top1": numerics.top1})
    whole = [at for at, step in enumerate(control.steps) if all(x.dtype.kind in "biu" for x in step.values())]
    return Apart(result, by_array, whole), numerics


def value_range(control: NDArray[Any]) -> tuple[float, float]:
    """Black and white: those of bytes, 0 to 1, -1 to 1, or else the least and the greatest value."""
    if control.dtype == np.uint8:
        return 0.0, 255.0
    low, high = float(control.min()), float(control.max())
    if low >= -1 and high <= 1:
        return (0.0 if low >= 0 else -1.0), 1.0
    return low, high


def _errors(control: Step, other: Step, where: str) -> dict[str, float]:
    ours, theirs = ({name: list(x.shape) for name, x in step.items()} for step in (control, other))
    if ours != theirs:
        found, wanted = (listed(f"{name} {each[name]}" for name in each) for each in (theirs, ours))
        raise fail(
            "mismatch", f"{where}, the patched model gives other shapes: {found} in place of {wanted}."
        )
    errors = {}
    for name, array in control.items():
        if np.isnan(array).any():
            raise fail("invalid", f"{where}, the control's {name} has NaN, so nothing can be judged by it.")
        wide = np.result_type(array, other[name], np.float32)
        total = difference(array.astype(wide, copy=False), other[name].astype(wide, copy=False))
        if total.stray_non_finite:
            count = f"{total.stray_non_finite:,} of {total.count:,}"
            raise fail("mismatch", f"{where}, {name} is NaN or infinite on one side, in {count} values.")
        errors[name] = min(total.relative_rmse, HUGE_ERROR)
    return errors


def _of_result(control: NDArray[Any], other: NDArray[Any]) -> dict[str, Any]:
    finite = np.isfinite(control)
    if control.dtype.kind == "c" or not finite.any():
        return {}
    low, high = value_range(control[finite])
    a, b = control[finite].astype(np.float64), other[finite].astype(np.float64)
    mse, norms = float(np.square(a - b).mean()), float(np.linalg.norm(a) * np.linalg.norm(b))
    return {
        "psnr_db": 10 * math.log10((high - low) ** 2 / mse) if mse and high > low else None,
        "cosine": float(np.clip(a @ b / norms, -1, 1)) if norms else None,
        "data_range": high - low,
    }
