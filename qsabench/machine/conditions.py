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

_POWER_SUPPLIES = Path("/sys/class/power_supply")
_PLATFORM_PROFILE = Path("/sys/firmware/acpi/platform_profile")
# For each key of the state: the warning's code, and its text.
_WARNINGS = {
    "on_battery": ("battery", "The machine is on battery, where clocks are lower and vary more. Plug it in."),
    "low_power_mode": ("low_power", "Low-power mode is on, which holds the clocks down. Turn it off."),
    "throttled": (
        "throttling",
        "The chip is slowing itself down because of heat. Let it cool, and run again.",
    ),
    "power_capped": (
        "power_cap",
        "The GPU is at its power cap, so alternating calls share one clock speed, and a gain or loss from "
        "power draw is hidden. --sustain 1 shows it.",
    ),
    "gpu_shared": (
        "other_processes",
        "Another process is using this GPU, which disturbs the times. Stop it, or choose another card with "
        "CUDA_VISIBLE_DEVICES.",
    ),
}


def power_state() -> dict[str, Any]:
    """Whatever can be read without privileges. On a Mac that takes a few processes."""
    return (_mac_state() if sys.platform == "darwin" else _linux_state()) | nvidia.state()


def current_state() -> dict[str, Any]:
    """The part of the state that changes under load, which is quick to read."""
    return _mac_heat() if sys.platform == "darwin" else nvidia.state()


def warnings_for(state: Mapping[str, Any], own_processes: int = 1, sustained: bool = False) -> list[Caution]:
    flags = {**state, "gpu_shared": state.get("gpu_processes", 0) > own_processes}
    if sustained:
        flags["power_capped"] = False
    return [Caution(code=code, message=text) for key, (code, text) in _WARNINGS.items() if flags.get(key)]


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
