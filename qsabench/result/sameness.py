"""What differs between two runs."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from qsabench.result.schema import Environment, Result

# These say when and in what state a run happened, not what it ran on.
_PASSING = {"git", "power"}


class Change(BaseModel):
    """A field such as `versions.mlx`. None means that it is absent, which is not the same as "0"."""

    field: str
    base: Any
    head: Any

    def __str__(self) -> str:
        base, head = ("unset" if value is None else value for value in (self.base, self.head))
        return f"{self.field}: {base} -> {head}"


def changes(base: Mapping[str, Any], head: Mapping[str, Any]) -> list[Change]:
    first, second = dict(flattened(base)), dict(flattened(head))
    return [
        Change(field=field, base=first.get(field), head=second.get(field))
        for field in first | second
        if first.get(field) != second.get(field)
    ]


def flattened(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def environment_changes(base: Environment, head: Environment) -> list[Change]:
    def fields(environment: Environment) -> dict[str, Any]:
        modes = {key: (environment.power or {}).get(key) for key in ("on_battery", "low_power_mode")}
        return environment.model_dump(exclude=_PASSING) | {"power": modes}

    return changes(fields(base), fields(head))


def device_of(environment: Environment) -> tuple[object, ...]:
    cores = (environment.metal or {}).get("gpu_cores")
    return environment.backend, environment.device_name, environment.machine, cores


def same_device(base: Environment, head: Environment) -> bool:
    return device_of(base) == device_of(head)


def job_changes(first: Result, second: Result) -> list[Change]:
    """Why the trials of two results cannot be parts of one run, apart from their code."""

    def fields(result: Result) -> dict[str, Any]:
        environment = result.environment
        return {
            **result.selection.model_dump(exclude={"target"}),
            "settings": result.settings.model_dump(exclude={"timeout"}) if result.settings else None,
            "command": "run" if result.timed else "check",
            "inputs": {"sha256": result.inputs.sha256},
            "device": f"{environment.device_name} ({environment.backend})",
            "versions": {name: environment.versions.get(name) for name in ("qsabench", "mlx", "numpy")},
            "precision_environment": environment.precision_environment,
        }

    found = changes(fields(first), fields(second))
    if first.planned != second.planned:
        odd = sorted(set(first.planned) ^ set(second.planned)) or ["their order"]
        found.append(Change(field=f"trials ({odd[0]})", base=len(first.planned), head=len(second.planned)))
    return found
