"""The shapes and axes that every figure is made of. A plotting library takes 50 ms for each of hundreds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup, escape

from qsabench.report.text import one_line

GRID, QUIET = "#8c959f44", "#6e7781"
# Enough for the average character of the figures' font.
CHARACTER_PX = 6.6
_LONGEST_LABEL = 60
_MOST_TICKS = 5


@dataclass(frozen=True)
class Axis:
    """Maps the values from `low` to `high` onto the pixels from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float, log_from: float = math.inf) -> "Axis":
        """With a margin. It is logarithmic if the largest value is over `log_from` times the smallest."""
        low, high = min(values), max(values)
        if low > 0 and high / low > log_from:
            margin = (high / low) ** 0.05
            return cls(low / margin, high * margin, start, end, True)
        margin = max(0.05 * (high - low), 0.002 * abs(high)) or 1
        return cls(low - margin, high + margin, start, end, False)

    def at(self, value: float) -> float:
        value, low, high = (math.log(x) if self.is_log else x for x in (value, self.low, self.high))
        return round(self.start + (self.end - self.start) * (value - low) / (high - low), 1)

    def ticks(self, least_step: float = 0.0) -> list[float]:
        """A few round values."""
        if self.is_log:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            factors = (1, 2, 5) if self.high < 200 * self.low else (1,)
            found = [x for n in powers for k in factors if self.low <= (x := k * 10.0**n) <= self.high]
            return found[:: max(1, math.ceil(len(found) / (_MOST_TICKS + 2)))]
        wanted = max((self.high - self.low) / _MOST_TICKS, least_step)
        step = next(x for k in (1, 2, 5, 10) if (x := k * 10.0 ** math.floor(math.log10(wanted))) >= wanted)
        return [n * step for n in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def element(name: str, content: str = "", /, **attributes: object) -> Markup:
    """Any text is escaped. An underscore in an attribute's name stands for a hyphen."""
    listed = "".join(f' {key.replace("_", "-")}="{escape(value)}"' for key, value in attributes.items())
    return Markup(f"<{name}{listed}>{escape(content)}</{name}>")


def picture(width: float, height: float, parts: Iterable[Markup]) -> Markup:
    size = {"width": round(width), "height": round(height), "viewBox": f"0 0 {width:.0f} {height:.0f}"}
    return element("svg", Markup().join(parts), **size, font_size=12, font_family="sans-serif")


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "currentColor") -> Markup:
    """Centred on `y`."""
    return element("text", short(words), x=round(x), y=round(y + 4), text_anchor=anchor, fill=colour)


def path(points: Iterable[tuple[float, float]], colour: str, **style: object) -> Markup:
    listed = " ".join(f"{x:g},{y:g}" for x, y in points)
    return element("polyline", points=listed, fill="none", stroke=colour, **style)


def dots(points: Iterable[tuple[float, float]], colour: str, size: float) -> Markup:
    steps = "".join(f"M{x:g} {y:g}h0" for x, y in points)
    return element("path", d=steps, stroke=colour, stroke_width=size, stroke_linecap="round")


def width_of_text(labels: Iterable[str]) -> float:
    # East Asian characters are about twice as wide.
    return CHARACTER_PX * max((sum(1 + (c > "\u2e7f") for c in short(x)) for x in labels), default=0)


def short(words: str) -> str:
    words = one_line(words)
    return words if len(words) <= _LONGEST_LABEL else words[: _LONGEST_LABEL - 1] + "…"
