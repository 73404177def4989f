"""Loading `FILE.py:FUNCTION`, where the function returns an `mlx.nn` module and a tuple of its inputs."""

import ast
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError, describe, unknown
from qsabench.checks.failure import locate
from qsabench.worker.module import BenchmarkModule, project_folders, read_source

_EXPECTED = "an mlx.nn module and a tuple of its inputs, as in `return block, (x,)`"


def names_a_function(model: str) -> bool:
    """Whether MODEL is meant as `FILE.py:FUNCTION`, and not as a Hugging Face name or a folder."""
    return (model.endswith(".py") or ":" in model) and not Path(model).is_dir()


def load_module_and_inputs(target: str) -> tuple[Any, tuple[Any, ...]]:
    """Import the file as a benchmark file is imported, and call the function."""
    import mlx.nn as nn

    file, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    source, path = read_source(Path(file)), Path(file).resolve()
    with blaming(f"{file} could not be imported"):
        module = BenchmarkModule.of(path, ast.parse(source, path), project_folders(path, None))
        module.install()
        sys.argv[:] = [file]
        __import__(module.name)  # Unlike importlib, it adds no frame of its own to an error.
    names = vars(sys.modules[module.name])
    if not callable(function := names.get(name)):
        own = [key for key, x in names.items() if inspect.isfunction(x) and x.__module__ == module.name]
        if not own:
            raise InputError(f"{file} defines no function. Add one that returns {_EXPECTED}.")
        if not name:
            raise InputError(f"{file}: name a function, as in {file}:{own[-1]}. It has: {', '.join(own)}.")
        raise unknown("function", name, own, file)
    with blaming(f"{target} failed when called with no arguments"):
        made = function()
    match made:
        case (nn.Module() as model, tuple() | list() as inputs):
            return model, tuple(inputs)
    kinds = f"({', '.join(type(x).__name__ for x in made[:6])})" if isinstance(made, tuple) else None
    raise InputError(f"{target} returned {kinds or type(made).__name__}, and should return {_EXPECTED}.")


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Turn an error in the user's code into one message that ends with their line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        where = locate(error)
        if isinstance(error, InputError) and not where:
            raise
        raise InputError(f"{what}: {describe(error)}" + (f"\n{where}" if where else "")) from None
