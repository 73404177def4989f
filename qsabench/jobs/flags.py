"""Turning a target and the command line's flags into a job."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError, unknown
from qsabench.base.files import reading
from qsabench.jobs.scenario import Scenario, builtin_scenarios, parse_toml, read_scenario
from qsabench.result.settings import Settings
from qsabench.stats.estimate import FEWEST_TRUSTED_BLOCKS
from qsabench.suites import SUITES
from qsabench.trial.settings import checked_settings
from qsabench.worker.job import Job

BUILTIN_CAPTURES = ("sample", "synthetic-h3")
# Warming up and checking take time too, so sampling gets at most this share of a trial's hard limit.
_BUDGET_SHARE = 0.4
_SLOTS_A_BLOCK = 4
_LONGEST_TIMEOUT_S = 1e6


@dataclass(frozen=True)
class Flags:
    """What the command line says. It overrides the scenario."""

    capture: str | None = None
    variants: list[str] = field(default_factory=list)
    filters: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    tensor_names: dict[str, str] = field(default_factory=dict)
    measure: dict[str, Any] = field(default_factory=dict)


def make_job(target: str, flags: Flags) -> Job:
    scenario, folder = _scenario_of(target)
    suite = scenario.suite
    if suite not in SUITES:
        if not suite.lower().endswith(".py"):
            raise unknown("suite", suite, [*SUITES, "a .py file's path"], target)
        suite = str(folder / suite)
        with reading(Path(suite)):
            Path(suite).open("rb").close()
    capture = scenario.capture
    if capture is not None and capture not in BUILTIN_CAPTURES:
        capture = str(folder / capture)
    return Job(
        target=target,
        suite=suite,
        description=scenario.description,
        capture=flags.capture or capture,
        variants=flags.variants or scenario.variants,
        filters=flags.filters,
        params=scenario.params | flags.params,
        tensor_names=scenario.map | flags.tensor_names,
        tolerance=scenario.tolerance,
        settings=_settings(scenario.measure | flags.measure),
    )


def parse_value(text: str) -> Any:
    """A --set value: TOML if it is that, else the text itself."""
    try:
        document = parse_toml(f"value = {text}", "--set")
    except InputError:
        return text
    return document["value"] if len(document) == 1 else text


def _scenario_of(target: str) -> tuple[Scenario, Path]:
    builtin = builtin_scenarios()
    path = builtin.get(target, Path(target))
    if path.suffix.lower() == ".py":
        return Scenario(suite=target), Path()
    if path.suffix.lower() == ".toml":
        return read_scenario(path), path.parent
    problem = unknown("scenario", target, builtin)
    raise InputError(f"{problem} Or give a .toml scenario or a .py benchmark file.")


def _settings(options: dict[str, Any]) -> Settings:
    """A budget or a timeout that was left at its default makes room for the sampling that is asked for."""
    settings = checked_settings(options)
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
