"""Importing a job's benchmarks, with every generator seeded."""

import ast
import contextlib
import importlib
import inspect
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from qsabench import arrays
from qsabench.base.errors import InputError, describe
from qsabench.case.benchmark import LISTENERS, Benchmark
from qsabench.case.tolerance import make_tolerance
from qsabench.checks.failure import locate
from qsabench.importing.module import BenchmarkModule, project_folders, read_source
from qsabench.suites import SUITES
from qsabench.worker.after_import import for_each_library
from qsabench.worker.job import Job
from qsabench.worker.own_tree import OwnTree
from qsabench.worker.tree import Tree

_FOR_CHILDREN = "QSABENCH_MODULE"
_INHERITANCE = TypeAdapter(tuple[BenchmarkModule, Tree | None, int])


def load_benchmarks(job: Job, tree: Tree | None = None) -> list[Benchmark]:
    seed_now_and_at_import(job.settings.seed)
    if job.file is None:
        module, name = SUITES[job.suite]
        found = getattr(importlib.import_module(f"qsabench.suites.{module}"), name)
        if isinstance(found, Benchmark):
            return [found]
        tolerance = None if job.tolerance is None else make_tolerance(job.tolerance, job.target)
        return list(found(job.params, tolerance))
    source = read_source(job.file)
    try:
        found = _import_file(job.file, source, job, tree)
    except BaseException as error:
        where = locate(error)
        raise InputError(
            f"{job.file} could not be imported: {describe(error)}" + (f"\n{where}" if where else "")
        ) from None
    if not found:
        raise InputError(
            f"{job.file} has no benchmark. Put @qsabench.benchmark() on a function "
            "that returns a qsabench.Case."
        )
    return found


def prepare_child() -> None:
    """Let a process that `multiprocessing` spawned import the benchmark file as its worker did."""
    if inheritance := os.environ.get(_FOR_CHILDREN):
        module, tree, seed = _INHERITANCE.validate_json(inheritance)
        if tree:
            OwnTree(tree, is_child=True)
        module.install()
        seed_now_and_at_import(seed)


def seed_now_and_at_import(seed: int) -> None:
    random.seed(seed)
    for_each_library(lambda library: library.seed(seed))


def _import_file(path: Path, source: bytes, job: Job, tree: Tree | None) -> list[Benchmark]:
    """Import it under its own name, so that a `__main__` block stays quiet."""
    file = path.resolve()
    syntax, project = ast.parse(source, file), project_folders(file, Path(tree.own) if tree else None)
    if job.installed_first:
        sys.path += map(str, project)
    module = BenchmarkModule.of(file, syntax, [] if job.installed_first else project)
    if job.packages:
        module = replace(module, folders=[job.packages, *module.folders])
    module.install()
    os.environ[_FOR_CHILDREN] = _INHERITANCE.dump_json((module, tree, job.settings.seed)).decode()
    sys.argv[:] = [str(path)]
    with _declared_by(module.name) as declared:
        values = vars(importlib.import_module(module.name)).values()
    # A result names the versions of the libraries that are loaded by now.
    for library in _imported_names(syntax) & {name.partition(".")[0] for name in arrays.LIBRARIES}:
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    bound = [value for value in values if isinstance(value, Benchmark)]
    imported = [each for each in bound if each not in declared]
    own = [each for each in declared if each in bound or not any(new.redefines(each) for new in bound)]
    return list(dict.fromkeys(imported + own))


@contextlib.contextmanager
def _declared_by(name: str) -> Iterator[list[Benchmark]]:
    """The benchmarks that the module's own statements make, and not those of modules that it imports."""
    declared: list[Benchmark] = []

    def note(benchmark: Benchmark) -> None:
        frame = inspect.currentframe()
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        if frame and frame.f_globals.get("__name__") == name:
            declared.append(benchmark)

    LISTENERS.append(note)
    try:
        yield declared
    finally:
        LISTENERS.remove(note)


def _imported_names(syntax: ast.Module) -> set[str]:
    """The top-level modules that the file imports anywhere, inside its functions too."""
    nodes = list(ast.walk(syntax))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}
