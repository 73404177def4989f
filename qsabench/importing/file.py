"""Importing a model's or a patch's file, and blaming its errors on its own lines."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from qsabench.base.errors import InputError, describe
from qsabench.checks.failure import locate
from qsabench.importing.module import BenchmarkModule, project_folders, read_source


def import_file(file: str, keep: bool = True) -> ModuleType:
    """Import `file` as a benchmark is, or raise `InputError`. Without `keep`, the next import reruns it."""
    source, path = read_source(Path(file)), Path(file).resolve()
    for known in list(sys.modules.values()):
        if type(known) is ModuleType and vars(known).get("__file__") == str(path):
            return known
    with blaming(f"{file} could not be imported"):
        # Unlike ast.parse, this adds no frame of its own to an error.
        syntax: Any = compile(source, path, "exec", ast.PyCF_ONLY_AST)
        module = BenchmarkModule.of(path, syntax, project_folders(path, None))
        module.install()
        sys.argv[:] = [file]
        # Two files can be given one stand-in name.
        sys.modules.pop(module.name, None)
        __import__(module.name)  # Nor does this, unlike importlib.
    return sys.modules[module.name] if keep else sys.modules.pop(module.name)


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
