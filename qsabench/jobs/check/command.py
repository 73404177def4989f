"""The command that checks one build of one trial again."""

import json
import shlex
from typing import Any

from qsabench.jobs.check.requests import Build
from qsabench.jobs.flags import parse_value
from qsabench.result.ids import label, trial_id
from qsabench.result.schema import Result
from qsabench.result.trial import Trial

# The flags that shape a case. The others choose trials or say where the result goes.
_KEPT = ("--capture", "--map", "--set", "--timeout")


def reproducing_command(result: Result, trial: Trial, build: Build) -> str:
    """It is made of what `result` records, so it holds nothing private."""
    flags = _flags_of(result.command)
    typed = {value.partition("=")[0].strip() for flag, value in flags if flag == "--set"}
    # Naming every axis keeps the case in a grid that is no full product, once another size takes its place.
    settings = {
        key: value
        for key, value in trial.params.items()
        if build.params and key not in (*typed, *trial.candidate_params, *build.params)
    } | build.params
    words = ["qsabench", "check", result.selection.target]
    for flag, value in flags:
        if flag != "--set" or value.partition("=")[0].strip() not in settings:
            words += [flag, value]
    for key, value in settings.items():
        words += ["--set", f"{key}={_as_typed(value)}"]
    params = {key: build.params.get(key, value) for key, value in trial.params.items()}
    words += ["--filter", trial_id(trial.group, trial.variant, params)]
    if build.seed or result.seed:
        words += ["--seed", str(build.seed)]
    return shlex.join(words)


def _flags_of(command: list[str]) -> list[tuple[str, str]]:
    found, words = [], iter(command)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in _KEPT:
            found.append((flag, value if equals else next(words, "")))
    return found


def _as_typed(value: Any) -> str:
    """The text that `--set` reads as a value with the same label."""
    if isinstance(value, list):
        return f"[{','.join(json.dumps(item if type(item) is int else label(item)) for item in value)}]"
    text = label(value)
    return text if label(parse_value(text)) == text else json.dumps(text, ensure_ascii=False)
