"""The keywords that `--sweep` passes to each patch."""

import ast
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError
from qsabench.importing.module import read_source

_TAKEN = ("prefill", "decode", "batch")


def keywords_for(files: list[str], sweep: Any) -> dict[str, list[dict[str, Any]]]:
    """By each patch's name, every combination of the values of those names that its function takes."""
    if not isinstance(sweep, Mapping) or not all(isinstance(each, list) and each for each in sweep.values()):
        raise InputError(
            f"sweep should give each name a list of values, as in {{bits=[4,8]}}, not {sweep!r}."
        )
    if sweep and not files:
        raise InputError("--sweep passes a keyword to a patch, so add --patch FILE.py.")
    taken = {file: _keywords_of(file) if sweep else [] for file in files}
    for name in sweep:
        if name in _TAKEN:
            raise InputError(f"--sweep {name}: a trial has a parameter of that name. Rename the keyword.")
        if not any(names is None or name in names for names in taken.values()):
            known = ", ".join(dict.fromkeys(each for names in taken.values() for each in names or ()))
            raise InputError(
                f"--sweep {name}: `patch` in {' or '.join(Path(file).name for file in files)} does not take "
                f"{name!r}. " + (f"It takes: {known}." if known else f"Write `def patch(model, {name}):`.")
            )
    found = {}
    for file, names in taken.items():
        own = {name: values for name, values in sweep.items() if names is None or name in names}
        found[Path(file).stem] = [dict(zip(own, values, strict=True)) for values in product(*own.values())]
    return found


def _keywords_of(file: str) -> list[str] | None:
    """None if it may take any. The file is only parsed, since importing it is part of the patch."""
    try:
        statements = ast.parse(read_source(Path(file))).body
    except (SyntaxError, ValueError):  # Its trial says where.
        return None
    for node in reversed(statements):
        if isinstance(node, ast.FunctionDef) and node.name == "patch":
            named = [*[*node.args.posonlyargs, *node.args.args][1:], *node.args.kwonlyargs]
            return None if node.args.kwarg else [each.arg for each in named]
    return None
