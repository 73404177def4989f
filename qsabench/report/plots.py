"""The HTML page's figures, as inline SVG."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.figure import Figure

from qsabench.report.model import ReportRow
from qsabench.report.text import one_line

_COLOURS = {"good": "#1a7f37", "bad": "#cf222e", "unsure": "#9a6700", "plain": "#57606a"}
_SERIES_COLOURS = {"control": "#57606a", "candidate": "#0969da"}
# Text stays text in the SVG, and a dollar sign in a name is no formula.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "font.size": 9, "svg.hashsalt": "qsabench"}
_MOST_POINTS = 400
_LONGEST_LABEL = 60


@matplotlib.rc_context(_STYLE)
def forest(rows: Sequence[ReportRow], threshold: float, ratio_label: str) -> Markup:
    """Each row's interval, around the band of changes that count as none."""
    figure = Figure(figsize=(7, 0.7 + 0.24 * len(rows)))
    axes = figure.subplots()
    axes.axvspan(1 / (1 + threshold / 100), 1 + threshold / 100, color="#eaeef2")
    axes.axvline(1, color="#8c959f", linewidth=0.8)
    for place, row in enumerate(rows):
        if row.interval:
            axes.plot(row.interval, [place, place], color=_COLOURS[row.tone])
        axes.plot([row.ratio or 1], [place], "o", color=_COLOURS[row.tone], markersize=4)
    ends = [end for row in rows for end in row.interval or [row.ratio or 1]]
    if max(*ends, 1) / min(*ends, 1) > 4:
        axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_yticks(range(len(rows)), [_short(row.label) for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel(ratio_label)
    return _svg(figure)


@matplotlib.rc_context(_STYLE)
def samples(row: ReportRow, labels: tuple[str, str]) -> Markup:
    figure = Figure(figsize=(4.3, 1.9))
    axes = figure.subplots()
    for name, (places, values) in row.series.items():
        shown = _thinned(values)
        x, y = [places[i] for i in shown], [values[i] for i in shown]
        axes.plot(x, y, ".", markersize=4 if len(x) < 100 else 2.5, label=name, color=_SERIES_COLOURS[name])
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    axes.set(xlabel=labels[0], ylabel=labels[1])
    axes.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97), handletextpad=0)
    return _svg(figure)


@matplotlib.rc_context(_STYLE)
def heat_map(rows: Sequence[ReportRow], ratio_label: str) -> Markup | None:
    """The ratio over a sweep: its widest parameter down, and the others across. None if it is no sweep."""
    keys = list(dict.fromkeys(key for row in rows for key in row.coordinates))
    values = {key: list(dict.fromkeys(row.coordinates.get(key, "") for row in rows)) for key in keys}
    varying = [key for key in keys if len(values[key]) > 1]
    if not set(varying) - {"variant"}:
        return None
    down = max(varying, key=lambda key: len(values[key]))
    across = [key for key in varying if key != down]
    ratios = {
        (row.coordinates.get(down, ""), "\n".join(row.coordinates.get(key, "") for key in across)): row.ratio
        for row in rows
    }
    ys, xs = (sorted({cell[axis] for cell in ratios}, key=_natural) for axis in (0, 1))
    logs = np.array([[math.log(ratios.get((y, x)) or math.nan) for x in xs] for y in ys])
    reach = max(float(np.nanmax(np.abs(logs))), 0.05)

    figure = Figure(figsize=(min(1.2 + 0.9 * len(xs), 14), 0.6 + 0.26 * len(ys)))
    axes = figure.subplots()
    axes.pcolormesh(logs, cmap="RdBu", vmin=-1.6 * reach, vmax=1.6 * reach, edgecolors="white")
    for (y, x), value in np.ndenumerate(logs):
        if math.isfinite(value):
            axes.text(x + 0.5, y + 0.5, f"{math.exp(value):.2f}", ha="center", va="center")
    axes.set_xticks(np.arange(len(xs)) + 0.5, ["\n".join(map(_short, x.split("\n"))) for x in xs])
    axes.set_yticks(np.arange(len(ys)) + 0.5, list(map(_short, ys)))
    axes.invert_yaxis()
    axes.set(xlabel=_short(", ".join(across)), ylabel=_short(down))
    axes.set_title(ratio_label, fontsize=9)
    return _svg(figure)


def _thinned(values: Sequence[float]) -> list[int]:
    """Evenly spaced samples, and the slowest ones, which are what a reader looks for."""
    if len(values) <= _MOST_POINTS:
        return list(range(len(values)))
    slowest = np.argsort(values)[-_MOST_POINTS // 10 :].tolist()
    return sorted({*range(0, len(values), -(-len(values) // _MOST_POINTS)), *slowest})


def _natural(text: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def _short(text: str) -> str:
    text = one_line(text)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _svg(figure: Figure) -> Markup:
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    text = io.StringIO()
    with warnings.catch_warnings():
        # The browser draws the text, so a glyph that matplotlib's font lacks does not matter.
        warnings.simplefilter("ignore")
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", bbox_inches="tight", metadata=metadata)
    # Inside HTML, neither the XML prologue nor the namespaces are needed.
    svg = text.getvalue()
    return Markup(re.sub(r' xmlns(:xlink)?="[^"]*"', "", svg[svg.index("<svg") :], count=2))
