"""Saying where records came from in a way that survives a move and names nothing outside the project."""

import os
import re
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.privacy import public_path
from qsabench.jobs.flags import BUILTIN_CAPTURES, Flags, make_job, parse_value
from qsabench.jobs.golden.records import Source
from qsabench.jobs.progress import Progress
from qsabench.jobs.scenario import builtin_scenarios
from qsabench.result.trial import Trial
from qsabench.worker.job import Job

NOT_RECORDED = "<not recorded>"
# Stands for the home folder in digests and names, and in the paths of earlier files.
HOME = "<home>"


def describe_source(job: Job, flags: Flags, sets: list[str], out: Path) -> Source:
    """What `out` keeps of the command, with `sets` from `public_settings`. A scenario keeps its choices."""
    folder, capture = out.resolve().parent, flags.capture
    return Source(
        target=job.target if job.target in builtin_scenarios() else _portable(job.target, folder),
        capture=capture if capture in BUILTIN_CAPTURES else _portable(capture, folder) if capture else None,
        set=sets,
        map=flags.tensor_names,
        seed=job.settings.seed,
    )


def public_settings(sets: list[str], job: Job, trials: list[Trial]) -> list[str]:
    """The --set flags as they were typed, but for those that may hold a secret or a private path."""
    public, found = job.public_params(trials), []
    for text in sets:
        key = text.partition("=")[0].strip()
        found.append(text if public[key] == job.params[key] else f"{key}={NOT_RECORDED}")
    return found


def job_of(source: Source, file: Path, overrides: Flags, target: str | None, progress: Progress) -> Job:
    """The job that wrote `source` to `file`. `target` and what `overrides` has replace its own."""
    folder, capture, params = file.resolve().parent, overrides.capture or source.capture, {}
    if capture and not overrides.capture and capture not in BUILTIN_CAPTURES:
        capture = _located(capture, folder, "capture", progress)
    if target is None:
        is_file = source.target.lower().endswith((".py", ".toml"))
        target = _located(source.target, folder, "target", progress) if is_file else source.target
    for text in source.set:
        key, equals, value = with_home(text).partition("=")
        if not equals:
            raise InputError(f"source.set should hold KEY=VALUE, but has {text!r}.")
        if value == NOT_RECORDED and key not in overrides.params:
            raise InputError(f"{key} may be private, so it was not recorded. Give it as --set {key}=VALUE.")
        params[key.strip()] = parse_value(value)
    params |= {key: value for key, value in overrides.params.items() if key in params}
    measure = overrides.measure | {"seed": source.seed}
    return make_job(target, Flags(capture, params=params, tensor_names=source.map, measure=measure))


def without_home(text: str) -> str:
    for home in (Path.home().resolve(), Path.home()):
        if home.name:
            text = re.sub(rf"(?<![\w.]){re.escape(str(home))}(?![\w.-])", HOME, text)
    return text.encode("utf-8", "backslashreplace").decode()


def with_home(text: str) -> str:
    return text.replace(HOME, str(Path.home()))


def _portable(name: str, folder: Path) -> str:
    """The way from the records to a file. For one outside the project, that is only its name."""
    # The last part may be a link to data elsewhere, and the link is what moves with the project.
    path, here = Path(name).parent.resolve() / Path(name).name, Path.cwd()
    checkout = next((each for each in (here, *here.parents) if (each / ".git").exists()), here)
    common = Path(os.path.commonpath([path.parent, folder]))
    if common != path.parent and not common.is_relative_to(checkout):
        return f"./{public_path(str(path))}"
    relative = os.path.relpath(path, folder)
    return relative if relative.startswith("../") else f"./{relative}"


def _located(recorded: str, folder: Path, flag: str, progress: Progress) -> str:
    """The file where the records say that it is or else, as when they were copied alone, near the user."""
    path = Path(with_home(recorded))
    places = [Path(os.path.normpath(folder / path)), path, Path(path.name)]
    for place in places:
        if os.path.exists(place):  # noqa: PTH110 - unlike Path.exists, it takes any text
            if place is not places[0]:
                progress.say(f"{places[0]} does not exist, so {place} in the working folder is the {flag}.")
            return str(place.absolute())
    raise InputError(
        f"source.{flag} is {recorded}, but {places[0]} does not exist. Give its path as --{flag}."
    )
