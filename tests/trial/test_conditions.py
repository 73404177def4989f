"""Warnings about the machine's state, from faked readings."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

from qsabench.machine import conditions, nvidia
from qsabench.worker import session
from qsabench.worker.job import Job
from qsabench.worker.requests import open_job
from tests.jobs.scripted import Machine, codes


class NVMLError(Exception):
    pass


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Linux with an empty /sys and no card."""
    monkeypatch.setattr(conditions, "sys", SimpleNamespace(platform="linux"))
    monkeypatch.setattr(conditions, "_POWER_SUPPLIES", tmp_path)
    monkeypatch.setattr(conditions, "_PLATFORM_PROFILE", tmp_path / "profile")
    monkeypatch.setattr(nvidia, "_card", lambda: None)

    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")

    return write


@pytest.fixture
def card(system, monkeypatch):
    def unsupported(*_):
        raise NVMLError

    def install(reasons=0, processes=1):
        nvml = SimpleNamespace(
            NVMLError=NVMLError,
            NVML_TEMPERATURE_GPU=0,
            NVML_CLOCK_SM=1,
            nvmlDeviceGetEnforcedPowerLimit=lambda _: 700_000,
            nvmlDeviceGetTemperatureV=unsupported,
            nvmlDeviceGetMaxClockInfo=lambda *_: 1980,
            nvmlDeviceGetCurrentClocksEventReasons=lambda _: reasons,
            nvmlDeviceGetComputeRunningProcesses=lambda _: [object()] * processes,
        )
        monkeypatch.setattr(nvidia, "active_backend", lambda: "cuda")
        monkeypatch.setattr(nvidia, "_card", lambda: (nvml, None))

    return install


def warned(**options):
    return {each.code: each.message for each in conditions.warnings_for(conditions.power_state(), **options)}


def trial(**settings):
    machine = Machine()
    side = machine.taking(1, np.negative)
    return machine.trial(side, side, np.arange(8.0), blocks=8, **settings)


@pytest.mark.parametrize(
    ("reading", "code", "remedy"),
    [
        ({"reasons": 0x04}, "power_cap", "--sustain"),
        ({"reasons": 0x20}, "throttling", "cool"),
        ({"reasons": 0x40}, "throttling", "cool"),
        ({"processes": 2}, "other_processes", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_cards_state_warns_the_trial_with_a_remedy(card, reading, code, remedy):
    card(**reading)
    (warning,) = trial().warnings
    assert warning.code == code and remedy in warning.message


def test_an_idle_card_is_no_warning_and_a_missing_reading_no_error(card):
    card(reasons=0x01)
    state = conditions.power_state()
    assert not warned() and state["power_limit_w"] == 700 and "temperature_c" not in state


def test_the_remedies_end_their_warnings(card):
    card(reasons=0x04)
    assert codes(trial(sustain=0.01)) == []
    card(processes=2)
    assert not warned(own_processes=2)


def test_a_linux_laptop(system):
    assert conditions.power_state() == {}
    system("hidpp_battery_0/status", "Discharging")
    system("BAT0/status", "Full")
    system("profile", "balanced")
    assert conditions.power_state() == {"on_battery": False, "low_power_mode": False}
    system("BAT0/status", "Discharging")
    system("profile", "low-power")
    found = warned()
    assert "Plug it in" in found["battery"] and "Turn it off" in found["low_power"]


def test_a_run_opens_with_the_lasting_warnings(system, monkeypatch):
    system("BAT0/status", "Discharging")
    monkeypatch.setattr(session, "load_benchmarks", lambda *_: [])
    job = Job(target="attention", suite="attention", settings={"clock": "wall"})
    try:
        opened = open_job(session.Session(), job, None, True, set())
    finally:
        gc.unfreeze()
    assert codes(opened) == ["battery"] and opened.environment.power["on_battery"]


@pytest.mark.parametrize(
    ("source", "mode", "pressure", "expected"),
    [
        ("AC", "lowpowermode         0", 0, []),
        ("AC", "powermode            2", 0, []),
        ("Battery", "lowpowermode         1", 0, ["battery", "low_power"]),
        ("AC", "powermode            1", 2, ["low_power", "throttling"]),
    ],
)
def test_a_mac(system, monkeypatch, source, mode, pressure, expected):
    outputs = {
        "batt": f"Now drawing from '{source} Power'\n -InternalBattery-0 (id=1)\t80%;",
        "-g": f"Currently in use:\n standby              1\n {mode}\n sleep                1",
        "com.apple.system.thermalpressurelevel": f"com.apple.system.thermalpressurelevel {pressure}",
    }
    monkeypatch.setattr(conditions, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(conditions, "command_output", lambda *command: outputs[command[-1]])
    assert list(warned()) == expected
    assert codes(trial()) == ["throttling"] * bool(pressure)


def test_a_missing_or_failing_program_reads_as_nothing(tmp_path):
    assert conditions.command_output(str(tmp_path / "pmset")) == conditions.command_output("false") == ""
