"""Judging a candidate's outputs against the control's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qsabench.arrays import dtype_name, is_array, is_float
from qsabench.case.tolerance import LIMITS, Tolerance
from qsabench.checks.difference import Difference, difference
from qsabench.result.trial import Trial, Worst

# With no tolerance: the limits on relative RMSE, and on the worst error over the control's largest
# magnitude, which catches one wrong edge tile. Narrow floats get two and four rounding steps. The wide
# ones get more, because they also accumulate in their own precision.
_DEFAULT_LIMITS = {
    "float64": (1e-12, 1e-12),
    "complex128": (1e-12, 1e-12),
    "float32": (1e-5, 1e-5),
    "complex64": (1e-5, 1e-5),
    "float16": (2**-9, 2**-8),
    "bfloat16": (2**-6, 2**-5),
}
_FLOAT8_LIMITS = (2**-4, 2**-2)


@dataclass(frozen=True)
class Numerics:
    """The errors of the worst output. `problem` says why they do not pass, if they do not."""

    problem: str | None
    max_abs: float | None = None
    relative_rmse: float | None = None
    equal_fraction: float | None = None
    worst: Worst | None = None
    any_finite: bool = True

    def added_to(self, trial: Trial) -> Trial:
        names = ("max_abs", "relative_rmse", "equal_fraction", "worst")
        return trial.model_copy(update={name: getattr(self, name) for name in names})


def compare(
    control: Mapping[str, Any], candidate: Mapping[str, Any], tolerance: Tolerance | None
) -> Numerics:
    """Compare two functions' outputs, as `output_leaves` gives them."""
    if problem := _other_structure(control, candidate):
        return Numerics(problem)
    tolerance = tolerance or Tolerance()
    found = {path: difference(leaf, candidate[path]) for path, leaf in control.items() if is_array(leaf)}
    count = sum(each.count for each in found.values())
    equal_fraction = sum(each.equal for each in found.values()) / count if count else 1.0

    problems = {path: _problem(each, control[path], tolerance) for path, each in found.items()}
    path = max(found, key=lambda p: (problems[p] is not None, found[p].stray_non_finite, found[p].max_abs))
    problem = problems[path] and f"{path} {problems[path]}"
    if not problem and equal_fraction < (tolerance.equal_fraction or 0):
        problem = f"equal_fraction is {equal_fraction:.9g}, under the limit of {tolerance.equal_fraction:.9g}"
    worst = _worst(path, found[path], tuple(control[path].shape))
    if problem and worst:
        problem += f". Worst at {worst.index}: {_short(worst.candidate)} in place of {_short(worst.control)}"

    strays = any(each.stray_non_finite for each in found.values())
    max_abs = math.inf if strays else max(each.max_abs for each in found.values())
    relative_rmse = math.inf if strays else max(each.relative_rmse for each in found.values())
    any_finite = not count or any(each.finite for each in found.values())
    return Numerics(
        problem and f"{problem}.", _finite(max_abs), _finite(relative_rmse), equal_fraction, worst, any_finite
    )


def _other_structure(control: Mapping[str, Any], candidate: Mapping[str, Any]) -> str | None:
    if control.keys() != candidate.keys():
        return f"The outputs are {_listed(candidate)} in place of {_listed(control)}."
    for path, expected in control.items():
        if _kind(candidate[path]) != _kind(expected):
            return f"{path} is {_kind(candidate[path]):.200} in place of {_kind(expected):.200}."
    return None


def _kind(leaf: Any) -> str:
    return f"{dtype_name(leaf)} {list(leaf.shape)}" if is_array(leaf) else repr(leaf)


def _listed(leaves: Mapping[str, Any]) -> str:
    paths = list(leaves)
    return ", ".join(paths[:4]) + (f" and {len(paths) - 4} more" if len(paths) > 4 else "")


def _problem(found: Difference, control: Any, tolerance: Tolerance) -> str | None:
    if found.stray_non_finite:
        return (
            f"is NaN or infinite on one side alone in {found.stray_non_finite:,} of {found.count:,} elements"
        )
    if tolerance.bits and found.equal_bits < found.count:
        return f"has other bits in {found.count - found.equal_bits:,} of {found.count:,} elements"
    max_abs, relative_rmse = tolerance.max_abs, tolerance.relative_rmse
    if all(getattr(tolerance, name) is None for name in LIMITS):
        if not is_float(control) and found.equal < found.count:
            return f"differs in {found.count - found.equal:,} of {found.count:,} elements"
        name = dtype_name(control)
        other = _FLOAT8_LIMITS if name.startswith("float8") else _DEFAULT_LIMITS["float64"]
        relative_rmse, share = _DEFAULT_LIMITS.get(name, other)
        max_abs = share * found.largest
    if relative_rmse is not None and found.relative_rmse > relative_rmse:
        return f"has a relative_rmse of {found.relative_rmse:.3g}, over the limit of {relative_rmse:.3g}"
    if max_abs is not None and found.max_abs > max_abs:
        return f"has a max_abs error of {found.max_abs:.3g}, over the limit of {max_abs:.3g}"
    return None


def _worst(path: str, found: Difference, shape: tuple[int, ...]) -> Worst | None:
    if found.worst_at is None:
        return None
    control, candidate = (
        str(value) if isinstance(value, complex) or not math.isfinite(value) else value
        for value in found.worst_values
    )
    index = [int(i) for i in np.unravel_index(found.worst_at, shape)]
    return Worst(output=path, index=index, control=control, candidate=candidate)


def _short(value: float | str) -> str:
    return f"{value:.8g}" if isinstance(value, float) else str(value)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
