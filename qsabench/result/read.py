"""Loading a result, whichever release or script wrote it."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from qsabench.base.errors import InputError
from qsabench.base.files import read_text
from qsabench.base.json_text import InvalidJson, parse_json
from qsabench.base.validation import explaining
from qsabench.result import comparison, foreign, profile
from qsabench.result.comparison import Comparison
from qsabench.result.derive import with_statistics
from qsabench.result.ids import trial_id
from qsabench.result.schema import FORMAT, MOST_TRIALS, Result
from qsabench.result.settings import Settings
from qsabench.result.trial import SIDES, Arm, Trial
from qsabench.result.write import Saved

LARGEST_FILE_MIB = 512
_OTHER_KINDS: dict[str, type[Comparison | profile.Profile]] = {
    comparison.FORMAT: Comparison,
    profile.FORMAT: profile.Profile,
}
_UNFINISHED_START = f'{{\n"format":"{FORMAT}",\n"complete":false,'


def read_result(path: str | os.PathLike[str]) -> Result:
    """The result at `path`, with any statistics that it lacks derived from its samples."""
    return _result(_parse(Path(path)), Path(path))


def read_saved(path: Path) -> Saved:
    """A result, or what `compare`, `gate` or `profile` saved."""
    document = _parse(path)
    version = document.get("format") if isinstance(document, dict) else None
    for known, kind in _OTHER_KINDS.items():
        if str(version).startswith(known.partition("/")[0]):
            _check_format(version, known, path)
            with explaining(str(path)):
                return kind.model_validate(document)
    return _result(document, path)


def _result(document: Any, path: Path) -> Result:
    if isinstance(document, dict) and "trials" not in document and {"id", "status"} <= document.keys():
        # One trial, as `Trial.model_dump_json` saves it.
        is_checked = document["status"] == "ok" and document.get("inputs_checked")
        document = {"trials": [document], "timed": not is_checked or bool(document.get("verdict"))}
    _check_kind(document, path)
    entries = document.pop("trials")
    with explaining(str(path), Settings.model_fields):
        result = Result.model_validate(document)

    trials: dict[str, Trial] = {}
    for index in range(len(entries)):
        # Dropping each entry once it is read halves the memory that a large file takes.
        entry, entries[index] = entries[index], None
        with explaining(str(path), prefix=f"trials[{index}]"):
            trial = Trial.model_validate(_with_defaults(entry) if isinstance(entry, dict) else entry)
        if result.timed and (problem := _unusable_times(trial)):
            raise InputError(f"{path}: trials[{index}].{problem}. Measure that trial again.")
        if trial.id in trials:
            raise InputError(f"{path}: trials[{index}].id repeats {trial.id!r}. Keep one of the two.")
        has_none = trial.status == "ok" and not result.timed
        trials[trial.id] = trial if has_none else with_statistics(trial, result.threshold)
    return result.model_copy(update={"trials": list(trials.values())})


def _parse(path: Path) -> Any:
    text = read_text(path, LARGEST_FILE_MIB)
    try:
        return parse_json(text, str(path), "Copy it again, or use a file that `qsabench run` saved.")
    except InvalidJson:
        if text.startswith(_UNFINISHED_START) and (recovered := _whole_trials(text)):
            return recovered
        if text.startswith('{"kernel"'):
            raise InputError(
                f"{path} holds golden records, not a result. Use `qsabench golden check`."
            ) from None
        raise


def _whole_trials(text: str) -> dict[str, Any] | None:
    """Recover an unfinished result whose run was killed while it appended a trial.

    Such a file has one trial a line. Its last line can be any mix of old and new bytes, so a parser for
    truncated JSON would not do.
    """
    head, found, rest = text.partition('\n"trials":[\n')
    document: dict[str, Any] = {}
    with suppress(ValueError):
        document = from_json(head + '"trials":[]}')
        for line in rest.split("\n"):
            document["trials"].append(from_json(line.removesuffix(",")))
    return document if found else None


def _check_kind(document: Any, path: Path) -> None:
    if name := foreign.name_of(document):
        raise InputError(f"{path} is {name}, not a qsabench result. Use a file that `qsabench run` saved.")
    if not isinstance(document, dict):
        raise InputError(f"{path} is not a qsabench result: it should be a JSON object with `trials`.")
    _check_format(document.get("format", FORMAT), FORMAT, path)
    if not isinstance(document.get("trials"), list):
        raise InputError(f"{path} is not a qsabench result: `trials` is missing or is not a list.")
    if len(document["trials"]) > MOST_TRIALS:
        raise InputError(f"{path}: trials has more than the limit of {MOST_TRIALS:,} entries.")


def _check_format(version: object, known: str, path: Path) -> None:
    if version != known:
        later = re.fullmatch(rf"{known.partition('/')[0]}/[1-9][\d.]*", str(version))
        advice = "Upgrade qsabench to read it." if later else "It is not a qsabench result."
        raise InputError(f"{path}: format is {version!r:.60}, and this version reads {known!r}. {advice}")


def _unusable_times(trial: Trial) -> str | None:
    if trial.speedup_ci and trial.speedup_ci[0] > trial.speedup_ci[1]:
        return "speedup_ci should be [low, high]"
    if trial.status != "ok":
        return None
    arms = [trial.control or Arm(), trial.candidate or Arm()]
    for side, arm in zip(SIDES, arms, strict=True):
        if not arm.samples_ms and arm.median_ms is None:
            return f"{side}.samples_ms is missing or empty, though the trial has no error"
    if len(arms[0].samples_ms) != len(arms[1].samples_ms):
        return "control.samples_ms and candidate.samples_ms differ in length"
    return None


def _with_defaults(entry: dict[str, Any]) -> dict[str, Any]:
    """Fill in what a file without a `format` leaves out. Its parameters are keys of the trial itself."""
    if "id" not in entry and "params" not in entry:
        params = {key: value for key, value in entry.items() if key not in Trial.model_fields}
        entry["params"] = params
        entry.setdefault("candidate_params", [key for key in params if key != "operator"])
    if isinstance(entry.get("id"), str):
        group, _, rest = entry["id"].partition("/")
        entry.setdefault("group", group)
        entry.setdefault("variant", rest.partition("[")[0])
    if "group" in entry:
        entry.setdefault("variant", entry["group"])
        if "id" not in entry and isinstance(entry["params"], dict):
            entry["id"] = trial_id(entry["group"], entry["variant"], entry["params"])
    entry.setdefault("status", "error" if entry.get("error") else "ok")
    return entry
