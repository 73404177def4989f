"""The config for a device and a shape."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError
from qsabench.base.files import reading
from qsabench.tables.keys import DEFAULT_KEY, shape_of
from qsabench.tables.platforms import platform_name
from qsabench.tables.read import files_of, read_table
from qsabench.tables.table import Entry, Section, Table


@dataclass(frozen=True)
class Pick:
    """A lookup's answer. `config` is the caller's own copy, and `unused` names its fields without meaning."""

    config: dict[str, Any]
    key: str
    platform: str
    unused: tuple[str, ...]


def lookup(
    table: Table | str | PathLike[str],
    device_name: str,
    shape: Mapping[str, object],
    *,
    fields: Collection[str] | None = None,
    default: Mapping[str, Any] | None = None,
) -> Pick:
    """The entry that stands for `shape` on this device. A path is read again only when its file changes.

    `fields` are those that the caller's kernel acts on. By default they are all of the config's, unless
    the table has a known schema, which then names them. `default` is the config where there is no such file,
    device or entry. Its pick has an empty `key`.
    """
    if not isinstance(table, Table) and (default is None or Path(table).exists()):
        table = _read(Path(table), _versions(Path(table)))
    if not isinstance(table, Table) or (default is not None and not _serves(table, device_name, shape)):
        return Pick(copy.deepcopy(dict(default or {})), "", platform_name(device_name), ())
    section = table.section(device_name)
    entry = _entry(section, shape, f"{table.source}: platform {section.platform!r}")
    if fields is None:
        fields = section.schema.fields_used_on(section.platform) if section.schema else entry.config
    unused = tuple(name for name in entry.config if name not in fields)
    return Pick(copy.deepcopy(dict(entry.config)), entry.key, section.platform, unused)


def _serves(table: Table, device_name: str, shape: Mapping[str, object]) -> bool:
    """Whether the table has anything for this device and shape. Wrong axes are left to raise."""
    section = table.find(device_name)
    if not section or not section.entries:
        return False
    if not section.axes or not isinstance(shape, Mapping) or shape.keys() != set(section.axes):
        return True
    return section.index.choose(shape_of({name: shape[name] for name in section.axes})) is not None


def _entry(section: Section, shape: Mapping[str, object], where: str) -> Entry:
    if not section.entries:
        raise InputError(f"{where} has no entries. Add some with `qsabench tune`.")
    if not section.axes:
        return section.entries[DEFAULT_KEY]
    if not isinstance(shape, Mapping) or shape.keys() != set(section.axes):
        raise InputError(
            f"{where} needs a shape with values for exactly ({', '.join(section.axes)}), but got {shape!r}."
        )
    wanted = shape_of({name: shape[name] for name in section.axes})
    if (key := section.index.choose(wanted)) is None:
        raise InputError(f"{where} has no entry like {wanted}: values that are not numbers must be equal.")
    return section.entries[key]


def _versions(path: Path) -> tuple[tuple[int, ...], ...]:
    with reading(path):
        found = [file.stat() for file in files_of(path)]
    return tuple(
        (each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found
    )


@lru_cache(maxsize=16)
def _read(path: Path, versions: object) -> Table:
    return read_table(path)
