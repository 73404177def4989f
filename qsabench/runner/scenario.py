"""Scenario files: a suite with its choices fixed."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from qsabench.base.errors import InputError, unknown
from qsabench.base.files import read_text
from qsabench.base.validation import explain
from qsabench.case.tolerance import LIMITS, Tolerance
from qsabench.result.settings import Settings

LARGEST_FILE_MIB = 1
DEEPEST_NESTING = 16
_PACKAGE = Path(__file__).parents[1]


class Scenario(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    suite: str
    description: str = ""
    capture: str | None = None
    variants: list[str] = []
    params: dict[str, Any] = {}
    tolerance: dict[str, Any] | None = None
    measure: dict[str, Any] = {}
    map: dict[str, str] = {}


def builtin_scenarios() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout beside it.
    folder = _PACKAGE / "scenarios" if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent / "scenarios"
    return dict(sorted((path.stem, path) for path in folder.glob("*.toml")))


def read_scenario(path: Path) -> Scenario:
    document = parse_toml(read_text(path, LARGEST_FILE_MIB), str(path))
    try:
        scenario = Scenario.model_validate(document)
    except ValidationError as error:
        # A misspelt `suite` is also a missing one, and the misspelling is the more useful to hear.
        for key in document.keys() - Scenario.model_fields.keys():
            raise unknown("key", key, Scenario.model_fields, str(path)) from None
        raise explain(error, str(path)) from None
    Settings.checked(scenario.measure, str(path), "measure")
    if scenario.tolerance is not None:
        make_tolerance(scenario.tolerance, str(path))
    return scenario


def parse_toml(text: str, where: str) -> dict[str, Any]:
    try:
        document = tomllib.loads(text)
    except RecursionError:
        document = None
    except ValueError as error:
        raise InputError(f"{where} is not valid TOML: {error}.") from None
    if document is None or _is_deeper(document, DEEPEST_NESTING):
        raise InputError(f"{where} is nested deeper than the limit of {DEEPEST_NESTING} levels.")
    return document


def make_tolerance(table: dict[str, Any], where: str) -> Tolerance:
    """A [tolerance] table: the limits, or `exact = true`."""
    limits = dict(table)
    if not isinstance(exact := limits.pop("exact", False), bool):
        raise InputError(f"{where}: tolerance.exact should be true or false.")
    for key in limits.keys() - LIMITS:
        raise unknown("tolerance key", key, (*LIMITS, "exact"), where)
    try:
        return Tolerance(**limits, bits=exact)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def _is_deeper(value: object, levels: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return items is not None and (levels == 0 or any(_is_deeper(item, levels - 1) for item in items))
