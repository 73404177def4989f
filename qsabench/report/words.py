"""Figures and facts as short text."""

import math
from collections import Counter
from collections.abc import Iterable

from qsabench.base.units import duration as duration
from qsabench.base.units import figure as figure
from qsabench.result.sameness import flattened
from qsabench.result.schema import Environment

_BACKEND_NAMES = {"metal": "Metal", "cuda": "CUDA", "cpu": "CPU"}
_LOPSIDED_PCT = 5


def sizes(counts: list[int]) -> str:
    """Bytes before and after, in one unit."""
    if not counts:
        return ""
    unit, size = next((each for each in (("GB", 1e9), ("MB", 1e6)) if min(counts) >= each[1]), ("kB", 1e3))
    return f"{' → '.join(figure(count / size) for count in counts)} {unit}"


def speedup(ratio: float | None, interval: tuple[float, float] | None) -> str:
    if ratio is None:
        return ""
    text = f"{ratio:.3f}x" if 0.1 <= ratio < 10 else f"{figure(ratio)}x"
    if not interval:
        return text
    low, high = interval
    if spread := _plus_minus(100 * (1 - low / ratio), 100 * (high / ratio - 1)):
        return f"{text} {spread}"
    return f"{figure(ratio)}x ({_end(low)} to {_end(high)})"


def time(ms: float, interval: tuple[float, float] | None) -> str:
    if not interval:
        return duration(ms)
    low, high = interval
    spread = _plus_minus(100 * (1 - low / ms), 100 * (high / ms - 1))
    return f"{duration(ms)} {spread or f'({duration(low)} to {duration(high)})'}"


def change(percent: float | None, interval: tuple[float, float] | None = None) -> str:
    if percent is None:
        return ""
    text = f"{percent:+.1f}%" if abs(percent) < 100 else f"{_signed(percent)}%"
    if not interval:
        return text
    low, high = interval
    return f"{text} {_plus_minus(percent - low, high - percent) or f'({_signed(low)} to {_signed(high)})'}"


def _signed(value: float) -> str:
    return f"{value:+.3g}" if abs(value) < 100 else f"+{figure(value)}" if value > 0 else figure(value)


def error(relative_rmse: float | None, equal_fraction: float | None) -> str:
    if equal_fraction == 1:
        return "equal"
    return "" if relative_rmse is None and equal_fraction is None else small(relative_rmse)


def small(value: float | None) -> str:
    """An error. A result holds an infinite one as None."""
    if not value:
        return "inf" if value is None else "0"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")


def share(value: float | None) -> str:
    """Rounded down, so that only all is 100%."""
    return "" if value is None else f"{math.floor(1000 * value + 1e-9) / 10:g}%"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def tally(words: Iterable[str]) -> str:
    counts = Counter(words)
    listed = ", ".join(f"{count:,} {word}" for word, count in counts.most_common())
    return f"{counted(counts.total(), 'trial')}{': ' if listed else ''}{listed}."


def hardware(environment: Environment, clocks: Iterable[str]) -> str:
    """One line: the device, the versions and the settings that change results."""
    backend = _BACKEND_NAMES.get(environment.backend or "")
    parts = [environment.device_name + (f" ({backend})" if backend else "")]
    # mlx-lm imports torch wherever it is installed, so torch then says nothing of the run.
    peer = ("mlx_lm", "mlx-lm") if "mlx_lm" in environment.versions else ("torch", "torch")
    for name, title in (("mlx", "MLX"), peer, ("jax", "JAX"), ("cupy", "CuPy")):
        if version := environment.versions.get(name):
            parts.append(f"{title} {version}")
    variables = environment.precision_environment.items()
    parts += [f"{name}={value}" for name, value in variables if value is not None and "CACHE" not in name]
    if used := sorted(set(clocks)):
        parts.append(f"{' and '.join(used)} {'clocks' if len(used) > 1 else 'clock'}")
    return " · ".join(parts)


def listing(environment: Environment) -> dict[str, str]:
    return {name: str(value) for name, value in flattened(environment.model_dump())}


def _plus_minus(below: float, above: float) -> str | None:
    """For an interval that reaches so many percent each way. None if one figure would misstate an end."""
    reach = max(below, above)
    if abs(above - below) > _LOPSIDED_PCT:
        return None
    return f"±{reach:.{0 if reach >= 9.95 else 2 if reach < 0.095 else 1}f}%"


def _end(ratio: float) -> str:
    return figure(ratio) if 1 <= ratio < 1000 else f"{ratio:.2g}"
