"""The flags that several commands share, declared once."""

import enum
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qsabench.base.errors import InputError
from qsabench.report.formats import ReportFormat

if TYPE_CHECKING:
    from qsabench.jobs.flags import Flags


class Exit(enum.IntEnum):
    FINDING = 1
    UNABLE = 2
    INTERRUPTED = 130


Format = ReportFormat


class PlainFormat(enum.StrEnum):
    TABLE = "table"
    JSON = "json"


def _option(*names: str, metavar: str, help: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False)


Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET", help="A built-in scenario's name, a .toml scenario or a .py benchmark file."
    ),
]
Capture = Annotated[
    str | None,
    _option("--capture", metavar="NAME|FILE", help="sample (the default), synthetic-h3 or a file."),
]
Variants = Annotated[
    list[str] | None, _option("--variant", metavar="NAME", help="Only this candidate. Repeatable.")
]
Filters = Annotated[
    list[str] | None,
    _option("--filter", metavar="GLOB", help="Only ids that match; * and ? are special. Repeatable."),
]
Sets = Annotated[
    list[str] | None,
    _option(
        "--set", metavar="KEY=VALUE", help="A parameter or capture setting, read as TOML or else as text."
    ),
]
Maps = Annotated[
    list[str] | None, _option("--map", metavar="q=NAME", help="A tensor's name in the capture file.")
]
Blocks = Annotated[
    int | None, _option("--blocks", metavar="N", help="A fixed number of blocks of four calls.")
]
Order = Annotated[
    str | None,
    _option("--order", metavar="mirrored|abba", help="ABBA or BAAB by a coin (the default), or always ABBA."),
]
Warmup = Annotated[
    int | None, _option("--warmup", metavar="N", help="Warm-up calls a side. [default: until settled]")
]
Repeats = Annotated[
    int | None, _option("--repeats", metavar="N", help="Calls in a sample. [default: as the clock needs]")
]
Budget = Annotated[
    float | None, _option("--budget", metavar="SECONDS", help="A trial's sampling time. [default: 3]")
]
Clock = Annotated[
    str | None,
    _option(
        "--clock", metavar="auto|wall|device", help="device is an NVIDIA GPU's busy time. [default: auto]"
    ),
]
Timeout = Annotated[
    float | None, _option("--timeout", metavar="SECONDS", help="A trial's hard limit. [default: 300]")
]
Seed = Annotated[
    int | None, _option("--seed", metavar="N", help="Seeds the inputs and the order. [default: 0]")
]
Cache = Annotated[
    str | None,
    _option("--cache", metavar="warm|cold", help="cold empties the caches before each call. [default: warm]"),
]
Sustain = Annotated[
    float | None,
    _option("--sustain", metavar="SECONDS", help="Time long slots, which show gains from power draw."),
]
OneCore = Annotated[
    bool | None,
    typer.Option(
        "--one-core/--all-cores",
        help="On a Linux CPU, one core is steadier but hides threading.",
        show_default=False,
    ),
]
Resume = Annotated[bool, typer.Option("--resume", help="Measure only what an interrupted run lacks.")]
Shard = Annotated[
    str | None, _option("--shard", metavar="I/N", help="Only the Ith of N parts of the trials, from 1.")
]
AllowMissing = Annotated[bool, typer.Option("--allow-missing", help="Pass when a trial of the base is gone.")]
SaveJson = Annotated[Path | None, _option("--out", metavar="FILE", help="Also save the JSON here.")]
Output = Annotated[Format, typer.Option("--format", help="What goes to standard output.")]
PlainOutput = Annotated[PlainFormat, typer.Option("--format", help="What goes to standard output.")]


def threshold_option(default: int) -> Any:
    return _option(
        "--threshold", metavar="PERCENT", help=f"The smallest change that matters. [default: {default}]"
    )


def make_flags(
    capture: str | None,
    variants: list[str] | None,
    filters: list[str] | None,
    sets: list[str] | None,
    maps: list[str] | None,
    **measure: object,
) -> "Flags":
    from qsabench.jobs.flags import Flags, parse_value
    from qsabench.trial.settings import checked_settings

    given = {name: value for name, value in measure.items() if value is not None}
    checked_settings(given, prefix="--")
    params = {key: parse_value(value) for key, value in assignments("--set", sets).items()}
    return Flags(capture, variants or [], filters or [], params, assignments("--map", maps), given)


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
