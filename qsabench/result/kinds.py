"""The kinds of JSON file that commands save, by which `--out` knows what it may replace."""

from pathlib import Path

from qsabench.base.destination import FileKind
from qsabench.base.files import read_text
from qsabench.base.json_text import parse_json
from qsabench.result import calibration
from qsabench.result.comparison import Comparison
from qsabench.result.profile import Profile
from qsabench.result.read import read_result, read_saved


def _is_result(path: Path) -> bool:
    # The reader also takes any object with a list of trials, which need not be qsabench's.
    result = read_result(path)
    return "format" in result.model_fields_set


def _is_calibration(path: Path) -> bool:
    document = parse_json(read_text(path, limit_mib=1), str(path), "")
    return isinstance(document, dict) and document.get("format") == calibration.FORMAT


RESULT = FileKind("a result", _is_result)
COMPARISON = FileKind("a comparison", lambda path: isinstance(read_saved(path), Comparison))
PROFILE = FileKind("a profile", lambda path: isinstance(read_saved(path), Profile))
CALIBRATION = FileKind("a calibration", _is_calibration)
