"""Making measuring settings from options, and refusing those that cannot work."""

from collections.abc import Mapping

from pydantic import ValidationError

from qsabench.base.errors import InputError
from qsabench.base.validation import explaining
from qsabench.clocks import CLOCKS, clock_type
from qsabench.result.settings import Settings
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS

# Warming up and checking take time too, so sampling gets at most this share of a trial's hard limit.
_BUDGET_SHARE = 0.4
_SLOTS_A_BLOCK = 4
_LONGEST_TIMEOUT_S = 1e6


def checked_settings(options: Mapping[str, object], where: str = "", prefix: str = "") -> Settings:
    """Settings from a user's options, or an error that names the wrong one."""
    with explaining(where, Settings.model_fields, prefix):
        settings = Settings.model_validate(dict(options))
        if settings.clock != "auto" and settings.clock not in CLOCKS:
            *names, last = map(repr, ["auto", *CLOCKS])
            expected = {"expected": f"{', '.join(names)} or {last}"}
            raise ValidationError.from_exception_data(
                "Settings",
                [{"type": "literal_error", "loc": ("clock",), "input": settings.clock, "ctx": expected}],
            )
    return settings


def fitted_settings(options: Mapping[str, object], where: str = "") -> Settings:
    """A budget or a timeout that was left at its default makes room for the sampling that is asked for."""
    settings = checked_settings(options, where)
    slots = _SLOTS_A_BLOCK * (settings.blocks or FEWEST_TRUSTED_BLOCKS) * (settings.sustain or 0)
    if "timeout" not in options:
        room = min(max(settings.budget, slots) / _BUDGET_SHARE, _LONGEST_TIMEOUT_S)
        settings = settings.model_copy(update={"timeout": max(settings.timeout, room)})
    elif "budget" not in options:
        budget = min(settings.budget, _BUDGET_SHARE * settings.timeout)
        settings = settings.model_copy(update={"budget": budget})
    if slots >= settings.timeout:
        raise InputError(
            f"--sustain {settings.sustain:g} takes {slots:g} s a trial, which is past its time limit of "
            f"{settings.timeout:g} s. Raise --timeout, or lower --sustain or --blocks."
        )
    return settings


def check_usable(settings: Settings) -> None:
    """Refuse settings that exclude each other, or that this machine cannot serve."""
    if settings.clock != "auto" and (reason := clock_type(settings.clock).unavailable()):
        raise InputError(f"--clock {settings.clock} is not available: {reason}. Use --clock wall.")
    if settings.kernels and (reason := clock_type("device").unavailable()):
        raise InputError(f"--kernels needs the device clock, which is not available: {reason}.")
    if settings.kernels and settings.clock not in ("auto", "device"):
        raise InputError(f"--kernels needs the device clock, so it cannot have --clock {settings.clock}.")
    if settings.sustain and settings.cache == "cold":
        raise InputError("--sustain runs calls back to back, so it cannot have --cache cold. Choose one.")
    if (settings.repeats or 1) > 1 and settings.cache == "cold" and settings.clock != "queued":
        raise InputError(
            "Repeated calls find the caches warm, so --cache cold cannot have --repeats, "
            "except with --clock queued."
        )
