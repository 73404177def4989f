"""An NVIDIA card's power and clocks, from NVML. Everything here is optional, and only reads."""

import contextlib
from collections.abc import Callable
from functools import cache
from typing import Any

from qsabench.machine.backend import active_backend, device_info

# NVML's bits for why the clocks are being held down.
_POWER_CAP = 0x04 | 0x80
_HEAT = 0x08 | 0x20 | 0x40


def state() -> dict[str, Any]:
    """What can be read of the card in use; nothing on other back ends."""
    if active_backend() != "cuda" or (found := _card()) is None:
        return {}
    nvml, card = found
    readers: dict[str, Callable[[], Any]] = {
        "power_limit_w": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000,
        "temperature_c": lambda: nvml.nvmlDeviceGetTemperatureV(card, nvml.NVML_TEMPERATURE_GPU),
        "max_clock_mhz": lambda: nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_SM),
        "power_capped": lambda: bool(nvml.nvmlDeviceGetCurrentClocksEventReasons(card) & _POWER_CAP),
        "throttled": lambda: bool(nvml.nvmlDeviceGetCurrentClocksEventReasons(card) & _HEAT),
        # A count, because a container's process ids are not those that the driver reports.
        "gpu_processes": lambda: len(nvml.nvmlDeviceGetComputeRunningProcesses(card)),
    }
    values = {}
    for name, read in readers.items():
        with contextlib.suppress(nvml.NVMLError):
            values[name] = read()
    return values


def driver_version() -> str | None:
    found = _card()
    return str(found[0].nvmlSystemGetDriverVersion()) if found else None


@cache
def _card() -> tuple[Any, Any] | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(str(device_info()["uuid"]))
    except pynvml.NVMLError:
        return None
