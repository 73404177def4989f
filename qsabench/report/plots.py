"""The figures of the HTML page and of a notebook, as inline SVG."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from qsabench.base.counting import ceil_div
from qsabench.report import svg
from qsabench.report.model import Chart, Curve, ReportRow
from qsabench.report.svg import GRID, QUIET, Axis

_TONES = {"good": "#1a7f37", "bad": "#cf222e", "unsure": "#9a6700", "plain": "#57606a"}
_CURVES = ("#0969da", "#bc4c00", "#1a7f37", "#8250df", "#bf3989", "#9a6700", "#1b7c83")
_MOST_POINTS = 400
_ROW_PX, _LINE_PX = 22, 15
# An axis is logarithmic where its largest value is this many times its smallest.
_LOG_FROM = 4


def forest(rows: Sequence[ReportRow], threshold: float, ratio_label: str) -> Markup:
    """Each row's interval, around the band of changes that count as none."""
    left, bottom = svg.width_of_text(row.label for row in rows) + 16, _ROW_PX * len(rows)
    band = (1 / (1 + threshold / 100), 1 + threshold / 100)
    ends = [end for row in rows for end in (row.ratio or 1, *(row.interval or ()))]
    x = Axis.over([*ends, *band], left, left + 500, _LOG_FROM)
    low, high = map(x.at, band)
    parts = [
        svg.element("rect", x=low, width=round(high - low, 1), height=bottom, fill=GRID),
        svg.path([(x.at(1), 0), (x.at(1), bottom)], QUIET),
        svg.path([(x.start, bottom), (x.end, bottom)], QUIET),
        *(svg.text(x.at(tick), bottom + 12, f"{tick:g}x") for tick in x.ticks()),
        svg.text(left + 250, bottom + 30, ratio_label),
    ]
    for place, row in enumerate(rows):
        y, colour = _ROW_PX * (place + 0.5), _TONES[row.tone]
        parts += [
            svg.text(left - 8, y, row.label, "end"),
            svg.path([(x.at(end), y) for end in row.interval or ()], colour, stroke_width=2),
            svg.dots([(x.at(row.ratio or 1), y)], colour, 7),
        ]
    return svg.picture(x.end + 20, bottom + 42, parts)


def samples(row: ReportRow, labels: tuple[str, str]) -> Markup:
    curves = []
    for name, (places, values) in row.series.items():
        shown = _thinned(values)
        curves.append(Curve(name, [places[i] for i in shown], [values[i] for i in shown], is_joined=False))
    return chart(Chart(row.id, *labels, curves), width=360, height=120)


def chart(drawn: Chart, width: int = 460, height: int = 190) -> Markup:
    """`height` is that of the area inside the axes."""
    others = itertools.cycle(_CURVES)
    colours = [QUIET if curve.name.partition(",")[0] == "control" else next(others) for curve in drawn.curves]
    top, legend = _legend(drawn.curves, colours, width)
    xs = [x for curve in drawn.curves for x in curve.xs]
    ys = [*(y for curve in drawn.curves for y in curve.ys), *drawn.levels.values(), *drawn.y_reach]
    x = Axis.over(xs, 66, width - 24, _LOG_FROM if drawn.is_by_size else math.inf)
    y = Axis.over(ys, top + height, top, _LOG_FROM)
    parts = [*legend, *_axes(drawn, x, y)]
    for name, level in drawn.levels.items():
        parts.append(svg.path([(x.start, y.at(level)), (x.end, y.at(level))], QUIET, stroke_dasharray=4))
        parts.append(svg.text(x.start + 4, y.at(level) - 8, name, "start", QUIET))
    for place, name in drawn.marks.items():
        at, side = x.at(place), "start" if x.at(place) < width * 0.7 else "end"
        parts.append(svg.path([(at, y.start), (at, y.end)], _TONES["bad"], stroke_dasharray=3))
        parts.append(svg.text(at + (4 if side == "start" else -4), y.start - 9, name, side, _TONES["bad"]))
    for curve, colour in zip(drawn.curves, colours, strict=True):
        points = [(x.at(a), y.at(b)) for a, b in zip(curve.xs, curve.ys, strict=True)]
        if curve.is_joined:
            parts.append(svg.path(points, colour, stroke_width=1.5))
        parts.append(svg.dots(points, colour, 9 if len(points) == 1 else 5 if len(points) < 50 else 3))
    return svg.picture(width, y.start + 42, parts)


def _legend(curves: Sequence[Curve], colours: Sequence[str], width: int) -> tuple[int, list[Markup]]:
    """Where it ends, and its parts."""
    x, y, parts = 66.0, 8, list[Markup]()
    for curve, colour in zip(curves, colours, strict=True):
        length = svg.width_of_text([curve.name]) + 24
        if parts and x + length > width:
            x, y = 66, y + _LINE_PX
        if curve.name:
            parts += [svg.dots([(x + 4, y)], colour, 7), svg.text(x + 12, y, curve.name, "start")]
        x += length
    return y + _LINE_PX + 4, parts


def _axes(drawn: Chart, x: Axis, y: Axis) -> Iterator[Markup]:
    yield svg.path([(x.start, y.end), (x.start, y.start), (x.end, y.start)], QUIET)
    for tick in y.ticks():
        yield svg.path([(x.start, y.at(tick)), (x.end, y.at(tick))], GRID)
        yield svg.text(x.start - 5, y.at(tick), f"{tick:.4g}", "end")
    free = -math.inf
    for place, name in (drawn.x_names or {tick: f"{tick:g}" for tick in x.ticks(least_step=1)}).items():
        half = svg.width_of_text([name]) / 2 + 4
        if x.low <= place <= x.high and x.at(place) - half >= free:
            free = x.at(place) + half
            yield svg.path([(x.at(place), y.start), (x.at(place), y.start + 4)], QUIET)
            yield svg.text(x.at(place), y.start + 13, name)
    yield svg.text((x.start + x.end) / 2, y.start + 31, drawn.x_label)
    yield svg.element("g", svg.text(-(y.start + y.end) / 2, 8, drawn.y_label), transform="rotate(-90)")


def heat_map(rows: Sequence[ReportRow], ratio_label: str) -> Markup | None:
    """The ratio over a sweep: its widest parameter down, and the others across. None if it is no sweep."""
    keys = list(dict.fromkeys(key for row in rows for key in row.coordinates))
    values = {key: list(dict.fromkeys(row.coordinates.get(key, "") for row in rows)) for key in keys}
    varying = [key for key in keys if len(values[key]) > 1]
    if not set(varying) - {"variant"}:
        return None
    down = max(varying, key=lambda key: len(values[key]))
    across = [key for key in varying if key != down]
    logs = {
        (row.coordinates.get(down, ""), tuple(row.coordinates.get(key, "") for key in across)): math.log(
            row.ratio or 1
        )
        for row in rows
    }
    ys = sorted({y for y, _ in logs}, key=_natural)
    xs = sorted({x for _, x in logs}, key=lambda names: list(map(_natural, names)))
    reach = max(0.05, *map(abs, logs.values()))

    left, bottom = svg.width_of_text([down, *across, *ys]) + 16, _ROW_PX * (len(ys) + 1)
    cell = max(56, svg.width_of_text(name for names in xs for name in names) + 10)
    parts = [svg.text(left - 8, 10, down, "end", QUIET), svg.text(left, 10, ratio_label, "start")]
    parts += [svg.text(left - 8, _ROW_PX * (at + 1.5), name, "end") for at, name in enumerate(ys)]
    for line, key in enumerate(across):
        y = bottom + _LINE_PX * (line + 0.8)
        parts.append(svg.text(left - 8, y, key, "end", QUIET))
        parts += [svg.text(left + cell * (at + 0.5), y, names[line]) for at, names in enumerate(xs)]
    for (name, names), value in logs.items():
        x, y = left + cell * xs.index(names), _ROW_PX * (ys.index(name) + 1)
        paint = {"fill": "#2166ac" if value > 0 else "#b2182b", "opacity": f"{0.6 * abs(value) / reach:.2f}"}
        parts.append(svg.element("rect", x=round(x), y=y, width=round(cell - 1), height=_ROW_PX - 1, **paint))
        parts.append(svg.text(x + cell / 2, y + _ROW_PX / 2, f"{math.exp(value):.2f}"))
    width = left + max(cell * len(xs), svg.width_of_text([ratio_label]))
    return svg.picture(width, bottom + _LINE_PX * len(across) + 8, parts)


def _thinned(values: Sequence[float]) -> list[int]:
    """Evenly spaced samples, and the slowest ones, which are what a reader looks for."""
    if len(values) <= _MOST_POINTS:
        return list(range(len(values)))
    slowest = sorted(range(len(values)), key=values.__getitem__)[-_MOST_POINTS // 10 :]
    return sorted({*range(0, len(values), ceil_div(len(values), _MOST_POINTS)), *slowest})


def _natural(text: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", text)]
