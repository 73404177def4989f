"""Saying where records came from in a way that survives a move and names no home folder."""

import os
import re
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.privacy import HOME, without_home
from qsabench.jobs.flags import BUILTIN_CAPTURES, Flags, make_job, parse_value
from qsabench.jobs.golden.records import Source
from qsabench.jobs.progress import Progress
from qsabench.jobs.scenario import builtin_scenarios
from qsabench.worker.job import Job


def describe_source(job: Job, flags: Flags, sets: list[str], out: Path) -> Source:
    """`sets` are the --set flags as they were typed. A scenario's own choices stay in its file."""
    folder, capture = out.resolve().parent, flags.capture
    return Source(
        target=job.target if job.target in builtin_scenarios() else _portable(job.target, folder),
        capture=capture if capture in BUILTIN_CAPTURES else _portable(capture, folder) if capture else None,
        set=[without_home(text) for text in sets],
        map=flags.tensor_names,
        seed=job.settings.seed,
    )


def job_of(source: Source, file: Path, overrides: Flags, target: str | None, progress: Progress) -> Job:
    """The job that wrote `source` to `file`. `target` and the capture in `overrides` replace its own."""
    folder, capture, params = file.resolve().parent, overrides.capture or source.capture, {}
    if capture and not overrides.capture and capture not in BUILTIN_CAPTURES:
        capture = _located(capture, folder, "capture", progress)
    if target is None:
        is_file = source.target.lower().endswith((".py", ".toml"))
        target = _located(source.target, folder, "target", progress) if is_file else source.target
    for text in source.set:
        key, equals, value = _with_home(text).partition("=")
        if not equals:
            raise InputError(f"source.set should hold KEY=VALUE, but has {text!r}.")
        params[key.strip()] = parse_value(value)
    measure = overrides.measure | {"seed": source.seed}
    return make_job(target, Flags(capture, params=params, tensor_names=source.map, measure=measure))


def _with_home(text: str) -> str:
    return text.replace(HOME, str(Path.home()))


def _portable(name: str, folder: Path) -> str:
    # The last part may be a link to data elsewhere, and the link is what moves with the project.
    path, home = Path(name).parent.resolve() / Path(name).name, Path.home().resolve()
    if path.is_relative_to(home) and not folder.is_relative_to(home):
        return f"{HOME}/{path.relative_to(home).as_posix()}"
    relative = Path(os.path.relpath(path, folder)).as_posix()
    # A way through somebody else's home folder would name them.
    if re.match(r"(\.\./)+(home|Users)/", relative):
        relative = path.name
    return relative if relative.startswith("../") else f"./{relative}"


def _located(recorded: str, folder: Path, flag: str, progress: Progress) -> str:
    """The file where the records say that it is or else, as when they were copied alone, near the user."""
    path = Path(_with_home(recorded))
    places = [Path(os.path.normpath(folder / path)), path, Path(path.name)]
    for place in places:
        if os.path.exists(place):  # noqa: PTH110 - unlike Path.exists, it takes any text
            if place is not places[0]:
                progress.say(f"{places[0]} does not exist, so {place} in the working folder is the {flag}.")
            return str(place.absolute())
    raise InputError(
        f"source.{flag} is {recorded}, but {places[0]} does not exist. Give its path as --{flag}."
    )
