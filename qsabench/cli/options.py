"""The flags that several commands share, declared once."""

import enum
import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qsabench.base.errors import InputError
from qsabench.report.formats import ReportFormat

if TYPE_CHECKING:
    from qsabench.base.destination import Destination, FileKind
    from qsabench.jobs.flags import Flags


class Exit(enum.IntEnum):
    FINDING = 1
    UNABLE = 2
    INTERRUPTED = 130


Format = ReportFormat


class PlainFormat(enum.StrEnum):
    TABLE = "table"
    JSON = "json"


def option(metavar: str | None, help: str, *names: str) -> Any:
    """A flag whose help states its default, if it has one. Without `names`, its parameter names it."""
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="A built-in scenario's name, a .toml scenario or a .py benchmark file."
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Measure only what an interrupted run lacks.")]
Shard = Annotated[str | None, option("I/N", "Only the Ith of N parts of the trials, from 1.")]
AllowMissing = Annotated[bool, typer.Option("--allow-missing", help="Pass when a trial of the base is gone.")]
AllowBaseFailure = Annotated[
    bool,
    typer.Option("--allow-base-failure", help="Pass a trial that the base fails or skips, unchecked."),
]
AllowChanged = Annotated[
    bool, typer.Option("--allow-changed", help="Pass a trial whose inputs changed, and so is not compared.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Also fail every trial that is inconclusive.")]
SaveJson = Annotated[Path | None, option("FILE", "Also save the JSON here.")]
Output = Annotated[ReportFormat, typer.Option("--format", help="What goes to standard output.")]
PlainOutput = Annotated[PlainFormat, typer.Option("--format", help="What goes to standard output.")]

THRESHOLD_HELP = "The smallest change that matters. [default: {}]"
# The flags that describe a job. Each has its type, then the arguments of `option`.
SELECTING = {
    "capture": (str, "NAME|FILE", "sample, sample-large, synthetic-h3 or a file."),
    "variant": (list[str], "NAME", "Only this candidate. Repeatable."),
    "filter": (list[str], "GLOB", "Only ids that match; * and ? are special. Repeatable."),
    "set": (list[str], "KEY=VALUE", "A parameter or capture setting, read as TOML or else as text."),
    "map": (list[str], "q=NAME", "A tensor's name in the capture file."),
}
# These are named as the fields of `Settings` are.
MEASURING = {
    "blocks": (int, "N", "A fixed number of blocks of four calls."),
    "order": (str, "mirrored|abba", "ABBA or BAAB by a coin (the default), or always ABBA."),
    "warmup": (int, "N", "Warm-up calls a side. [default: until settled]"),
    "repeats": (int, "N", "Calls in a sample. [default: as the clock needs]"),
    "budget": (float, "SECONDS", "A trial's sampling time. [default: 3]"),
    "threshold": (float, "PERCENT", THRESHOLD_HELP.format(1)),
    "clock": (
        str,
        "auto|wall|queued|device",
        "A call and its wait, a call in a loop, or an NVIDIA GPU's busy time. [default: auto]",
    ),
    "cache": (str, "warm|cold", "cold gives each call inputs that are not in the caches. [default: warm]"),
    "sustain": (float, "SECONDS", "Time long slots, which show gains from power draw."),
    "one_core": (
        bool,
        None,
        "On a Linux CPU, one core is steadier but hides threading.",
        "--one-core/--all-cores",
    ),
    "kernels": (bool, None, "List each side's GPU kernels, on an NVIDIA GPU.", "--kernels"),
    "timeout": (float, "SECONDS", "A trial's hard limit. [default: 300]"),
    "seed": (int, "N", "Seeds the inputs and the order. [default: 0]"),
}
_JOB_FLAGS: dict[str, Any] = {**SELECTING, **MEASURING}

# The job flags that the user typed, by name.
Given = dict[str, Any]
Command = Callable[..., None]


def job_flags(*names: str, without: Collection[str] = (), **own_help: str) -> Callable[[Command], Command]:
    """Put these flags in the place of a command's parameter `given`, which then receives their values.

    `own_help` replaces a flag's help. For a default of its own, a command uses `{name: default} | given`.
    """
    flags = {name: _parameter(name, own_help.get(name)) for name in names if name not in without}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_given(**values: Any) -> None:
            given = {name: value for name in flags if (value := values.pop(name)) is not None}
            command(given=given, **values)

        # typer finds a command's flags in its signature.
        parameters: list[inspect.Parameter] = []
        for name, own in inspect.signature(command).parameters.items():
            parameters += flags.values() if name == "given" else [own.replace(kind=own.KEYWORD_ONLY)]
        vars(with_given)["__signature__"] = inspect.Signature(parameters)
        return with_given

    return decorate


def _parameter(name: str, own_help: str | None) -> inspect.Parameter:
    kind, metavar, usual_help, *spellings = _JOB_FLAGS[name]
    annotation = Annotated[kind | None, option(metavar, own_help or usual_help, *spellings)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def make_flags(given: Given) -> "Flags":
    from qsabench.jobs.flags import Flags, parse_value
    from qsabench.trial.settings import checked_settings

    measure = {name: value for name, value in given.items() if name in MEASURING}
    checked_settings(measure, prefix="--")
    return Flags(
        capture=given.get("capture"),
        variants=given.get("variant", []),
        filters=given.get("filter", []),
        params={key: parse_value(value) for key, value in assignments("--set", given.get("set")).items()},
        tensor_names=assignments("--map", given.get("map")),
        measure=measure,
    )


def destination(
    path: Path | None, kind: "FileKind", inputs: Iterable[str | Path] = (), flag: str = "--out"
) -> "Destination | None":
    """The file that `flag` names, if it was given. One that may not be written is refused now."""
    from qsabench.base.destination import Destination

    return Destination(path, kind, inputs, flag).check() if path else None


def assignments(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not key.strip() or not equals:
            raise InputError(f"{flag} {text}: write it as KEY=VALUE.")
        pairs[key.strip()] = value
    return pairs


def parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {text}: write it as I/N with I from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


def check_amount(flag: str, value: float | None) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise InputError(f"{flag} should be a finite number of at least 0, but is {value}.")
