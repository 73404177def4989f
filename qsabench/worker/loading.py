"""Importing a job's benchmarks."""

import contextlib
import importlib
import random
import re
import sys
from pathlib import Path
from types import ModuleType

from qsabench import arrays
from qsabench.base.errors import InputError, describe
from qsabench.base.files import read_bytes, read_text
from qsabench.case.benchmark import Benchmark
from qsabench.checks.failure import locate
from qsabench.suites import SUITES
from qsabench.worker.job import Job

_LARGEST_FILE_MIB = 16


def load_benchmarks(job: Job) -> list[Benchmark]:
    if job.file is None:
        module, name = SUITES[job.suite]
        return [getattr(importlib.import_module(f"qsabench.suites.{module}"), name)]
    values = vars(_run_file(job.file, job.settings.seed)).values()
    found = list(dict.fromkeys(value for value in values if isinstance(value, Benchmark)))
    if not found:
        raise InputError(
            f"{job.file} has no benchmark. Put @qsabench.benchmark() on a function "
            "that returns a qsabench.Case."
        )
    return found


def seed_generators(seed: int) -> None:
    random.seed(seed)
    for library in arrays.loaded():
        library.seed(seed)


def _run_file(path: Path, seed: int) -> ModuleType:
    """Run it as a script is run, but under its own name, so that a `__main__` block stays quiet."""
    source, file = read_bytes(path, _LARGEST_FILE_MIB), path.resolve()
    # Python decodes its own source, by the coding line too, but not the UTF-16 that PowerShell writes.
    if b"\0" in source:
        source = read_text(path, _LARGEST_FILE_MIB).encode()
    name = file.stem if file.stem.isidentifier() and file.stem not in sys.modules else "__benchmark__"
    sys.modules[name] = module = ModuleType(name)
    module.__file__ = str(file)
    sys.argv[:] = [str(path)]
    # A library can only be seeded once it is imported, and the file may draw from it at once.
    for library in arrays.LIBRARIES:
        if re.search(rf"^\s*(import|from) {re.escape(library)}\b".encode(), source, re.MULTILINE):
            with contextlib.suppress(ImportError):
                importlib.import_module(library)
    sys.path.insert(0, str(file.parent))
    seed_generators(seed)
    try:
        exec(compile(source, file, "exec"), vars(module))
    except BaseException as error:
        where = locate(error)
        raise InputError(
            f"{path} could not be imported: {describe(error)}" + (f"\n{where}" if where else "")
        ) from None
    return module
