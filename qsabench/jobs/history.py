"""Reading many results, and putting them in the order of their commits."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.files import reading
from qsabench.base.privacy import public_path
from qsabench.jobs.progress import Progress
from qsabench.machine.conditions import command_output
from qsabench.result.history import History, PastRun, PastTrial, history_of
from qsabench.result.read import read_result

_COMMIT = re.compile(r"[0-9a-f]{7,64}")


def read_history(paths: Sequence[Path], progress: Progress) -> History:
    """The history in these results and folders. A folder's other files are left out, with a warning."""
    entries = []
    for file, is_named in dict(_files(paths)).values():
        try:
            entries.append(_entry(file))
        except InputError as error:
            if is_named:
                raise
            progress.warn(f"Left out: {error}")
    # Outside the working folder only a file's last name is public, and several may have the same.
    names = Counter(each.name for each in entries if not _git(each, "commit"))
    entries = [
        replace(x, name=f"{x.name}#{at}") if names[x.name] > 1 else x for at, x in enumerate(entries, 1)
    ]
    if not entries:
        raise InputError(f"{paths[0]} has no .json results. Give a folder of what `qsabench run` saved.")
    return history_of(_in_order(entries, paths[0] if paths[0].is_dir() else paths[0].parent))


def _files(paths: Sequence[Path]) -> Iterator[tuple[Path, tuple[Path, bool]]]:
    """Each file and whether it was named, keyed by its real path so that it counts once."""
    for path in paths:
        with reading(path):
            if not path.is_dir():
                yield path.resolve(), (path, True)
                continue
            for file in sorted(path.rglob("*.[jJ][sS][oO][nN]")):
                if not any(part.startswith(".") for part in file.relative_to(path).parts):
                    yield file.resolve(), (file, False)


def _entry(file: Path) -> PastRun:
    result = read_result(file)
    if not result.timed:
        raise InputError(f"{file} holds no times, since `check` saved it.")
    figures = {trial.id: PastTrial.of(trial) for trial in result.trials}
    entry = PastRun(public_path(str(file)), result.model_copy(update={"trials": [], "planned": []}), figures)
    if commit := _git(entry, "commit"):
        return replace(entry, name=f"{commit}+" if _git(entry, "dirty") else str(commit))
    return entry


def _in_order(entries: list[PastRun], folder: Path) -> list[PastRun]:
    """The runs, oldest first: by git if a checkout here has all the commits, or else by their records."""
    commits = {str(_git(each, "commit")) for each in entries}
    if all(map(_COMMIT.fullmatch, commits)):
        for place in (Path.cwd(), folder):
            listed = command_output("git", "rev-list", "--date-order", "--reverse", *commits, "--", cwd=place)
            if commits <= (order := {name: at for at, name in enumerate(listed.split())}).keys():
                return sorted(entries, key=lambda x: (order[str(_git(x, "commit"))], x.name, _created(x)))
    return sorted(entries, key=_recorded_place)


def _recorded_place(entry: PastRun) -> tuple[float, int, float]:
    committed, ancestors = _git(entry, "committed"), _git(entry, "ancestors")
    # A rebase gives many commits the same time.
    return (
        _seconds(committed) or _created(entry),
        ancestors if isinstance(ancestors, int) else 0,
        _created(entry),
    )


def _git(entry: PastRun, field: str) -> object:
    return (entry.head.environment.git or {}).get(field)


def _created(entry: PastRun) -> float:
    return _seconds(entry.head.created)


def _seconds(text: object) -> float:
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(str(text))
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return 0.0
