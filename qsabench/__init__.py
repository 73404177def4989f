"""Is the candidate faster than the control, and does it compute the same?

Names are imported on first use, so that commands which need no MLX do not wait for it.
"""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from qsabench.base.errors import InputError as InputError
    from qsabench.capture.capture import Capture as Capture
    from qsabench.capture.load import load_capture as load_capture
    from qsabench.capture.record import record as record
    from qsabench.capture.save import save_capture as save_capture
    from qsabench.case.benchmark import benchmark as benchmark
    from qsabench.case.case import Candidate as Candidate
    from qsabench.case.case import Case as Case
    from qsabench.case.case import Deferred as Deferred
    from qsabench.case.case import Fastest as Fastest
    from qsabench.case.case import Skip as Skip
    from qsabench.case.space import Space as Space
    from qsabench.case.tolerance import Tolerance as Tolerance
    from qsabench.checks.selection import picked_scores as picked_scores
    from qsabench.models.one_module import module_case as module_case
    from qsabench.models.variant import replace_modules as replace_modules
    from qsabench.result.read import read_result as read_result
    from qsabench.result.schema import Result as Result
    from qsabench.result.trial import Trial as Trial
    from qsabench.tables.lookup import Pick as Pick
    from qsabench.tables.lookup import lookup as lookup
    from qsabench.tables.platforms import platform_name as platform_name
    from qsabench.tables.read import read_table as read_table
    from qsabench.tables.table import Table as Table
    from qsabench.tables.write import write_table as write_table
    from qsabench.trial.measure import measure as measure

__version__ = "0.1.0"

# The imports above, which only type checkers run, are the one list of the public names and their modules.
_HOMES = {
    alias.asname: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.module
    for alias in node.names
    if alias.asname
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qsabench' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
