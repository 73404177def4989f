"""The command line as results record it: with only those values that are known to be safe to publish."""

import json
import re
import sys
from typing import TYPE_CHECKING, Any

import typer

from qsabench.base.privacy import HIDDEN, public_path, public_text

if TYPE_CHECKING:
    from qsabench.worker.job import Job

# A flag is known by its metavar. The value of one that is in none of these groups is not recorded.
_NUMBERS = {"N", "N[,N...]", "I/N", "SECONDS", "PERCENT"}
_PATHS = {"FILE", "FILE.py", "FILE.py:FUNCTION", "NAME|FILE", "PATH", "TABLE", "TARGET", "MODEL"}
# These are known by name. The command stops unless the value is a choice, or a name in the user's code.
_NAMES = {
    *("--format", "--order", "--clock", "--cache", "--tolerance"),
    *("--variant", "--filter", "--map", "--base", "--platform"),
}
_REQUIREMENT = re.compile(r"[\w.-]+(\[[\w,-]+\])? *[<>=!~]=? *[\d.*]+")


def recorded_command(job: "Job | None" = None) -> list[str]:
    """The running command's words. A `--set` has the value that `job` may record."""
    from qsabench.cli import app

    command: Any = typer.main.get_command(app)
    words, typed = ["qsabench"], iter(sys.argv[1:])
    for word in typed:
        flag, equals, value = word.partition("=")
        option = next((each for each in command.params if flag.startswith("-") and flag in each.opts), None)
        if word in getattr(command, "commands", ()):
            command = command.commands[word]
        if option is None or option.is_flag:
            words.append(public_path(word))
        elif equals:
            words.append(f"{flag}={_public(flag, option.metavar, value, job)}")
        else:
            words += [flag, _public(flag, option.metavar, next(typed, ""), job)]
    return words


def _public(flag: str, metavar: str | None, value: str, job: "Job | None") -> str:
    key, equals, _ = value.partition("=")
    if metavar in _PATHS:
        return public_path(value)
    if metavar in _NUMBERS or flag in _NAMES or (flag == "--base-with" and _REQUIREMENT.fullmatch(value)):
        return public_text(value)
    if flag == "--sweep" and job and (swept := job.public_params().get("sweep", {}).get(key.strip())):
        return f"{key}={','.join(each if isinstance(each, str) else json.dumps(each) for each in swept)}"
    if flag == "--set" and job:
        public = job.public_params().get(key.strip())
        if public == job.params.get(key.strip()):
            return value
        return f"{key}={public if isinstance(public, str) else json.dumps(public)}"
    return f"{key}={HIDDEN}" if metavar == "K=V" and equals and key.isidentifier() else HIDDEN
