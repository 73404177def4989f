"""Turning a target and the command line's flags into a job."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError, unknown
from qsabench.base.files import reading
from qsabench.jobs.scenario import Scenario, builtin_scenarios, parse_toml, read_scenario
from qsabench.suites import SUITES
from qsabench.trial.settings import fitted_settings
from qsabench.worker.job import Job

BUILTIN_CAPTURES = ("sample", "sample-large", "synthetic-h3")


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
        gpu_capture=None if flags.capture else scenario.gpu_capture,
        variants=flags.variants or scenario.variants,
        filters=flags.filters,
        params=scenario.params | flags.params,
        tensor_names=scenario.map | flags.tensor_names,
        tolerance=scenario.tolerance,
        settings=fitted_settings(scenario.measure | flags.measure),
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
