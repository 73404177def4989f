"""Adding entries to a table file without losing what it holds."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from os import PathLike
from pathlib import Path

from qsabench.base.destination import Destination, FileKind
from qsabench.base.errors import InputError
from qsabench.base.files import resolved
from qsabench.tables.keys import decode_key, encode_key
from qsabench.tables.layouts import Document, read_json, recognise
from qsabench.tables.read import read_table
from qsabench.tables.table import Fields, Section, locating_errors

AnyShape = Mapping[str, object] | str
Entries = Mapping[str, Fields] | Iterable[tuple[AnyShape, Fields]]
TABLE = FileKind("a config table", lambda path: read_table(path) is not None)


def write_table(path: str | PathLike[str], platform: str, entries: Entries) -> None:
    """Set the configs of these shapes, given as (shape, config) pairs or by key, in one atomic step.

    All else in the file stays, its layout included. In a folder, the file is `<platform>.json`.
    """
    path = Path(path)
    with _folder_lock(path if path.is_dir() else path.resolve().parent):
        file, text = _updated(path, platform, entries)
        Destination(file, TABLE, flag="--table").write(text.encode())


def check_table(
    path: str | PathLike[str], platform: str, shapes: Iterable[AnyShape], configs: Iterable[Fields] = ()
) -> None:
    """Fail now, rather than after the tuning, if `write_table` would refuse these shapes or configs."""
    shapes = list(shapes)
    file, document = _merged(Path(path), platform, [(shape, {}) for shape in shapes])
    if shapes:
        # Each config is checked beside one that the file has, which can show that it has a known schema.
        others = document.platforms[platform]
        key = next(key for key, config in others.items() if not config)
        example = dict(islice(((each, config) for each, config in others.items() if config), 1))
        for config in configs:
            Section.of(str(file), platform, example | {key: config}, None)


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    """Take turns with other writers. The lock is on the folder, since the file itself gets replaced."""
    with ExitStack() as held:
        # Some network file systems have no locks, and writing reports a folder that cannot be used.
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _updated(path: Path, platform: str, entries: Entries) -> tuple[Path, str]:
    file, document = _merged(path, platform, entries.items() if isinstance(entries, Mapping) else entries)
    for key, config in document.platforms[platform].items():
        with locating_errors(str(file), platform, key):
            _check_json(config)
    # What is written must be readable.
    Section.of(str(file), platform, document.platforms[platform], None)
    return file, json.dumps(document.to_json(), indent=2) + "\n"


def _merged(path: Path, platform: str, entries: Iterable[tuple[AnyShape, Fields]]) -> tuple[Path, Document]:
    file = path / f"{platform}.json" if path.is_dir() else path
    if resolved(file).is_file() and resolved(file).stat().st_size:
        document = _existing(file, platform)
    else:
        document = Document("platforms" if file == path else "keys", {})
    Destination(file, TABLE, flag="--table").check()
    configs = document.platforms.setdefault(platform, {})
    axes = next(filter(None, map(decode_key, configs)), None)
    for given, config in entries:
        with locating_errors(str(file), platform, given):
            shape = decode_key(given) if isinstance(given, str) else given
            order: Mapping[str, object] = (axes or shape) if shape else {}
            if shape.keys() != order.keys():
                raise InputError(f"the table's shapes have the axes ({', '.join(order)}). Use another file.")
            key = encode_key({name: shape[name] for name in order})
        axes = axes or decode_key(key)
        configs[key] = dict(config) if isinstance(config, Mapping) else config
    return file, document


def _existing(file: Path, platform: str) -> Document:
    try:
        document = recognise(file, read_json(file))
        for name, configs in document.platforms.items():
            Section.of(str(file), name, configs, None)
    except InputError as error:
        raise InputError(f"{error} The file was left as it is: mend it, or write to another.") from None
    if document.layout != "platforms" and platform not in document.platforms:
        raise InputError(
            f"{file} holds only platform {file.stem!r}. For {platform!r}, name its folder or another file."
        )
    return document


def _check_json(config: object) -> None:
    try:
        json.dumps(config, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"the config cannot be written as JSON ({error}).") from None
