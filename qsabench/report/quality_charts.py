"""The charts of speed against error, and of error by step over the floor."""

from collections.abc import Mapping, Sequence

from qsabench.report.model import Chart, Curve
from qsabench.report.svg import Axis
from qsabench.result.quality import Quality

_FLOOR = "control, under rounding alone"


def charts_of(qualities: Mapping[str, Quality], speedups: Mapping[str, float | None]) -> list[Chart]:
    """Both are by the settings' names. A logarithmic axis has no zero, so exact steps are left out."""
    if not qualities:
        return []
    first = next(iter(qualities.values()))
    by_step = {_FLOOR: first.floor_by_step} | {name: each.by_step for name, each in qualities.items()}
    curves = [_positive(name, errors) for name, errors in by_step.items()]
    charts = [_speed_against_error(qualities, speedups)]
    if len(first.by_step) > 1 and any(curve.xs for curve in curves):
        charts.append(Chart("Error by step", "step", "relative RMSE, mean of the seeds", curves))
    return charts


def _speed_against_error(qualities: Mapping[str, Quality], speedups: Mapping[str, float | None]) -> Chart:
    first = next(iter(qualities.values()))
    floor = first.floor.loss if first.floor else 0.0
    losses = [floor, *(each.loss for each in qualities.values())]
    # A setting without any error stands to the left of the others.
    least = min(filter(None, losses), default=1e-8) / 10
    curves = [Curve(_FLOOR if floor else f"{_FLOOR}: no error", [floor or least], [1.0], is_joined=False)]
    for name, quality in qualities.items():
        speedup = speedups[name]
        points = ([quality.loss or least], [speedup]) if speedup else ([], [])
        curves.append(Curve(name if quality.loss else f"{name}: no error", *points, is_joined=False))
    places = [x for curve in curves for x in curve.xs]
    ticks = Axis.over(places, 0, 1, log_from=4).ticks()
    return Chart(
        "Speed against error: the top left is best",
        "the result's error, for the worst seed" if first.kl is None else "KL, for the worst seed",
        "speedup",
        curves,
        levels={"": 1.0},
        x_names={tick: f"{tick:.3g}" for tick in ticks},
        y_reach=(0.9, 1.1),
        is_by_size=True,
    )


def _positive(name: str, errors: Sequence[float]) -> Curve:
    steps = [step for step, error in enumerate(errors, 1) if error]
    return Curve(name, steps, [errors[step - 1] for step in steps])
