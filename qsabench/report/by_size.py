"""Charts of time and rate against the size that a benchmark sweeps."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from qsabench.report import words
from qsabench.report.model import Chart, Curve
from qsabench.result.alone import is_alone, solo_timing
from qsabench.result.ids import bracketed, label
from qsabench.result.schema import Peaks
from qsabench.result.trial import SIDES, Trial

# More curves than this cannot be told apart.
_MOST_CURVES = 16

# For each curve's name, and each size: the trial and the time.
_Points = dict[str, dict[float, tuple[Trial, float]]]


def size_charts(trials: Sequence[Trial], peaks: Peaks | None) -> list[Chart]:
    """For trials of one benchmark. The size is the number or shape that it sweeps most widely."""
    timed = [trial for trial in trials if trial.status == "ok" and trial.median_ms("candidate")]
    if not (key := _size_of(timed)) or len(points := _points(timed, key)) > _MOST_CURVES:
        return []
    values = sorted((trial.params[key] for trial in timed), key=_size)
    names = {_size(each): label(each) if isinstance(each, list) else f"{each:,}" for each in values}
    blank = Chart("", key, "", [], x_names=names, is_by_size=True)

    def chart(title: str, unit: str, value: Callable[[Trial, float], float], peak: float | None) -> Chart:
        curves = []
        for name, curve in points.items():
            if found := {size: y for size in sorted(curve) if (y := value(*curve[size]))}:
                curves.append(Curve(name, list(found), list(found.values())))
        levels = {f"measured peak, {words.figure(peak)} {unit}": peak} if peak else {}
        reach = [] if unit == "ms" else [0.0]
        title = f"{title} against {key}"
        return replace(blank, title=title, y_label=unit, curves=curves, levels=levels, y_reach=reach)

    matmul, copy = (peaks.matmul_tflop_per_s, peaks.copy_gb_per_s) if peaks else (None, None)
    charts = [
        chart("Time", "ms", lambda trial, ms: ms, None),
        chart("Arithmetic rate", "TFLOP/s", lambda trial, ms: (trial.flops or 0) / ms / 1e9, matmul),
        chart("Memory rate", "GB/s", lambda trial, ms: (trial.bytes or 0) / ms / 1e6, copy),
    ]
    for unit in dict.fromkeys(trial.item_unit for trial in timed if trial.items):
        charts.append(chart("Rate", f"{unit}/s", lambda trial, ms: 1e3 * (trial.items or 0) / ms, None))
    return [each for each in charts if each.curves]


def _size_of(trials: Sequence[Trial]) -> str | None:
    """Sizes spread over a wider range than settings do, such as how far a loop is unrolled."""
    reach = {}
    for key in trials[0].params if trials else ():
        values = [trial.params.get(key) for trial in trials]
        if not all(map(_is_size, values)):
            continue
        sizes = set(map(_size, values))
        # Two shapes of one size would be one point.
        if len(sizes) == len(set(map(label, values))):
            reach[key] = (len(sizes) - 1) * math.log((max(sizes) + 1) / (min(sizes) + 1))
    return max(reach, key=lambda key: reach[key]) if any(reach.values()) else None


def _is_size(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(each, int) for each in value) and _is_size(_size(value))
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e18


def _size(value: Any) -> float:
    """A number, or how many elements a shape has."""
    size: float = math.prod(value) if isinstance(value, list) else value
    return size


def _points(trials: Sequence[Trial], key: str) -> _Points:
    points: _Points = defaultdict(dict)
    for trial in trials:
        others = bracketed({name: value for name, value in trial.params.items() if name != key})
        if is_alone(trial) and (alone := solo_timing(trial)):
            points[others[1:-1]][_size(trial.params[key])] = (trial, alone.median_ms)
            continue
        for name, side in zip(("control", trial.variant), SIDES, strict=True):
            if ms := trial.median_ms(side):
                points[name + others].setdefault(_size(trial.params[key]), (trial, ms))
    return points
