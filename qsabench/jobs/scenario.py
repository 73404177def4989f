"""Scenario files: a suite with its choices fixed."""

import re
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from qsabench.base.errors import InputError, unknown
from qsabench.base.files import read_text
from qsabench.base.validation import explaining
from qsabench.case.tolerance import LIMITS, make_tolerance
from qsabench.result.settings import Settings
from qsabench.trial.settings import checked_settings

LARGEST_FILE_MIB = 1
DEEPEST_NESTING = 16
_PACKAGE = Path(__file__).parents[1]
# tomllib takes time and memory by the square of a dotted key's length, so a long one must not reach it.
_LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}""")


class Scenario(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    suite: str
    description: str = ""
    capture: str | None = None
    gpu_capture: Literal["sample", "sample-large", "synthetic-h3"] | None = None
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
    # A misspelt `suite` is also a missing one, and the misspelling is the more useful to hear.
    for key in document:
        if key not in Scenario.model_fields:
            raise _stray_key(key, path)
    with explaining(str(path)):
        scenario = Scenario.model_validate(document)
    checked_settings(scenario.measure, str(path), "measure")
    if scenario.tolerance is not None:
        make_tolerance(scenario.tolerance, str(path))
    return scenario


def parse_toml(text: str, where: str) -> dict[str, Any]:
    try:
        document = None if _LONG_KEY.search(text) else tomllib.loads(text)
    except RecursionError:
        document = None
    except ValueError as error:
        # Its repr shows what cannot be seen, such as a no-break space.
        line = re.search(r"at line (\d+)", str(error))
        shown = " The line is {!r:.120}".format(text.split("\n")[int(line[1]) - 1]) if line else ""
        raise InputError(f"{where} is not valid TOML: {error}.{shown}") from None
    if document is None or _is_deeper(document, DEEPEST_NESTING):
        raise InputError(f"{where} is nested deeper than the limit of {DEEPEST_NESTING} levels.")
    return document


def _is_deeper(value: object, levels: int) -> bool:
    """Whether lists and tables are nested more than `levels` deep in `value`."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)


def _stray_key(key: str, path: Path) -> InputError:
    for table, keys in (("measure", Settings.model_fields), ("tolerance", (*LIMITS, "exact"))):
        if key in keys:
            return InputError(f"{path}: unknown key {key!r}. Put it under [{table}].")
    return unknown("key", key, Scenario.model_fields, str(path))
