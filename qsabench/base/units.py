"""Numbers and times as people read them."""

import math


def figure(value: float) -> str:
    """Three significant digits, without an exponent for sizes that people read."""
    if not 1e-3 <= abs(value) < 1e6:
        return f"{value:.3g}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(float(f'{value:.3g}')))))}f}"


def duration(ms: float | None) -> str:
    if ms is None:
        return ""
    for unit, size in (("s", 1e3), ("ms", 1), ("µs", 1e-3)):
        if ms >= size * 0.9995:
            return f"{figure(ms / size)} {unit}"
    return f"{figure(ms * 1e6)} ns"


def over_limit(value: float, limit: float, unit: str = "") -> str:
    """Both with three digits, or with as many as tell them apart."""
    digits = next((n for n in range(3, 17) if f"{value:.{n}g}" != f"{limit:.{n}g}"), 17)
    return f"{value:.{digits}g}{unit}, over the limit of {limit:.{digits}g}"
