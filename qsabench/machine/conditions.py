"""The machine's power and thermal state, and the warnings that it calls for."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qsabench.machine import nvidia
from qsabench.result.trial import Caution
from qsabench.result.warnings import Battery, LowPower, OtherProcesses, PowerCap, Throttling

_POWER_SUPPLIES = Path("/sys/class/power_supply")
_PLATFORM_PROFILE = Path("/sys/firmware/acpi/platform_profile")


def power_state() -> dict[str, Any]:
    """The power and heat that can be read without privileges. On a Mac that takes a few processes."""
    return (_mac_state() if sys.platform == "darwin" else _linux_state()) | nvidia.state()


def current_state() -> dict[str, Any]:
    """The part of the state that changes under load, which is quick to read."""
    return _mac_heat() if sys.platform == "darwin" else nvidia.state()


def warnings_for(state: Mapping[str, Any], own_processes: int = 1, sustained: bool = False) -> list[Caution]:
    holds = {
        Battery(): state.get("on_battery"),
        LowPower(): state.get("low_power_mode"),
        Throttling(): state.get("throttled"),
        PowerCap(): state.get("power_capped") and not sustained,
        OtherProcesses(): state.get("gpu_processes", 0) > own_processes,
    }
    return [warning for warning, is_so in holds.items() if is_so]


def command_output(*command: str, cwd: Path | None = None) -> str:
    """What an optional helper program prints, or nothing."""
    try:
        done = subprocess.run(
            command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()


def _mac_state() -> dict[str, Any]:
    state = _mac_heat()
    if source := re.search(r"'(\w+) Power'", command_output("pmset", "-g", "batt")):
        state["on_battery"] = source[1] == "Battery"
    if mode := re.search(r"^\s*(?:low)?powermode\s+(\d)", command_output("pmset", "-g"), re.MULTILINE):
        state["low_power_mode"] = mode[1] == "1"
    return state


def _mac_heat() -> dict[str, Any]:
    level = re.search(
        r"\s(\d+)$", command_output("notifyutil", "-g", "com.apple.system.thermalpressurelevel")
    )
    return {"thermal_pressure": int(level[1]), "throttled": level[1] != "0"} if level else {}


def _linux_state() -> dict[str, Any]:
    state = {}
    with contextlib.suppress(OSError):
        # Mice and the like have batteries too, under other names.
        if statuses := [path.read_text().strip() for path in _POWER_SUPPLIES.glob("BAT*/status")]:
            state["on_battery"] = "Discharging" in statuses
    with contextlib.suppress(OSError):
        state["low_power_mode"] = _PLATFORM_PROFILE.read_text().strip() == "low-power"
    return state
