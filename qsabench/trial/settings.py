"""Refusing measuring settings that cannot work."""

from collections.abc import Mapping

from pydantic import ValidationError

from qsabench.base.errors import InputError
from qsabench.base.validation import explain
from qsabench.clocks import CLOCKS, clock_type
from qsabench.result.settings import Settings


def checked_settings(options: Mapping[str, object], where: str = "", prefix: str = "") -> Settings:
    """Settings from a user's options, or an error that names the wrong one."""
    try:
        settings = Settings.model_validate(dict(options))
        if settings.clock != "auto" and settings.clock not in CLOCKS:
            *names, last = map(repr, ["auto", *CLOCKS])
            expected = {"expected": f"{', '.join(names)} or {last}"}
            raise ValidationError.from_exception_data(
                "Settings",
                [{"type": "literal_error", "loc": ("clock",), "input": settings.clock, "ctx": expected}],
            )
    except ValidationError as error:
        raise explain(error, where, Settings.model_fields, prefix) from None
    return settings


def check_usable(settings: Settings) -> None:
    """Refuse settings that exclude each other, or that this machine cannot serve."""
    if settings.clock != "auto" and (reason := clock_type(settings.clock).unavailable()):
        raise InputError(f"--clock {settings.clock} is not available: {reason}. Use --clock wall.")
    if settings.sustain and settings.cache == "cold":
        raise InputError("--sustain runs calls back to back, so it cannot have --cache cold. Choose one.")
    if (settings.repeats or 1) > 1 and settings.cache == "cold":
        raise InputError("Repeated calls find the caches warm, so --cache cold cannot have --repeats.")
