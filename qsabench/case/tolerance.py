"""How close a candidate's outputs must be to the control's."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

from qsabench.base.errors import InputError, unknown

LIMITS = ("max_abs", "relative_rmse", "equal_fraction", "kl", "worst_kl", "top1", "scale", "atol", "rtol")
_SHARES = ("equal_fraction", "top1")


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Only the limits named apply; with none, each output gets its dtype's default.

    `max_abs` bounds the worst error and `relative_rmse` is rms(error) / rms(control), both for each
    output. `equal_fraction` is the least share of all elements that must be equal. A NaN or infinity
    on one side alone fails under every tolerance.

    `kl` and `top1` judge float outputs as logits over their last axis: the most mean KL divergence from
    the control, in nats, and the least share of rows whose top choices agree. `worst_kl` bounds
    the divergence of each row.

    With `atol` or `rtol`, each element must be within atol + rtol * |control|, as in `allclose`.

    `scale` multiplies the dtypes' default limits, for outputs to which no other limit applies.
    """

    max_abs: float | None = None
    relative_rmse: float | None = None
    equal_fraction: float | None = None
    kl: float | None = None
    top1: float | None = None
    bits: bool = False
    worst_kl: float | None = None
    scale: float | None = None
    atol: float | None = None
    rtol: float | None = None

    def __post_init__(self) -> None:
        for name in LIMITS:
            value, most = getattr(self, name), 1 if name in _SHARES else math.inf
            if value is None:
                continue
            if (
                isinstance(value, bool)
                or not isinstance(value, numbers.Real)
                or not 0 <= float(value) <= most
            ):
                allowed = "from 0 to 1" if most == 1 else "of at least 0"
                raise InputError(f"tolerance {name} should be a number {allowed}, but is {value!r}.")

    @property
    def judges_logits(self) -> bool:
        return (self.kl, self.worst_kl, self.top1) != (None, None, None)

    @property
    def judges_elements(self) -> bool:
        return (self.atol, self.rtol) != (None, None)

    @property
    def is_exact(self) -> bool:
        return self.bits or 0 in (self.max_abs, self.relative_rmse) or self.equal_fraction == 1

    def eased(self, slack: float, sensitivity: float, growth: float) -> "Tolerance":
        """The limits for an input that magnifies errors, and enlarges the outputs, by these factors."""
        factor, limits = slack * sensitivity, self.limits()
        factors = {
            "max_abs": factor * growth,
            "atol": factor * growth,
            "kl": factor**2,
            "worst_kl": factor**2,
        }
        eased: dict[str, Any] = {
            name: limit * factors.get(name, factor) for name, limit in limits.items() if limit
        }
        eased |= {name: max(0, 1 - (1 - limits[name]) * factor) for name in _SHARES if name in limits}
        eased["scale"] = limits.get("scale", 1) * slack
        return replace(self, **eased)

    def limits(self) -> dict[str, float]:
        """Those that limit anything."""
        named = {name: getattr(self, name) for name in LIMITS}
        return {name: float(value) for name, value in named.items() if value not in (None, math.inf)}

    @classmethod
    def exact(cls) -> "Tolerance":
        """Equal bits, so -0.0 differs from 0.0."""
        return cls(bits=True)


def make_tolerance(table: dict[str, Any], where: str) -> Tolerance:
    """A [tolerance] table: the limits, or `exact = true`."""
    limits = dict(table)
    if not isinstance(exact := limits.pop("exact", False), bool):
        raise InputError(f"{where}: tolerance.exact should be true or false.")
    for key in limits:
        if key not in LIMITS:
            raise unknown("tolerance key", key, (*LIMITS, "exact"), where)
    try:
        return Tolerance(**limits, bits=exact)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except OverflowError:
        raise InputError(f"{where}: a tolerance is too large for a float. Write inf for no limit.") from None
