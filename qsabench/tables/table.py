"""A table in memory: platform, then shape key, then config."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qsabench.base.errors import InputError
from qsabench.tables.keys import DEFAULT_KEY, Shape, decode_key
from qsabench.tables.known_schemas import KNOWN_SCHEMAS
from qsabench.tables.nearest import ShapeIndex
from qsabench.tables.platforms import platform_name, variant_name
from qsabench.tables.schema import ConfigSchema

Fields = Mapping[str, Any]
# Raises `InputError` for a config that its kernel cannot take.
Check = Callable[[Fields], object]


@dataclass(frozen=True)
class Entry:
    """One shape's config. The shape of the `default` entry is empty."""

    key: str
    shape: Shape
    config: Fields


@dataclass(frozen=True, eq=False)
class Section:
    """One platform's entries, by key. All but `default` have the same `axes`, in that order."""

    platform: str
    axes: tuple[str, ...]
    entries: Mapping[str, Entry]

    @classmethod
    def of(cls, source: str, platform: str, configs: Mapping[str, Any], check: Check | None) -> "Section":
        """Check a platform's part of a file. `source` names the file in errors."""
        entries = {}
        for key, config in configs.items():
            with locating_errors(source, platform, key):
                entries[key] = Entry(key, decode_key(key), config)
                if not isinstance(config, Mapping):
                    raise InputError(f"a config should be an object of fields, not {reprlib.repr(config)}.")
        # Take the axes that most keys have, so that an error names the key that differs.
        counts = Counter(tuple(entry.shape) for entry in entries.values() if entry.shape)
        section = cls(platform, max(counts, key=lambda axes: (counts[axes], len(axes)), default=()), entries)
        for entry in entries.values():
            with locating_errors(source, platform, entry.key):
                section._check(entry, check)
        return section

    @cached_property
    def schema(self) -> ConfigSchema | None:
        configs = [entry.config for entry in self.entries.values()]
        return next((schema for schema in KNOWN_SCHEMAS if schema.describes(self.axes, configs)), None)

    @cached_property
    def index(self) -> ShapeIndex:
        return ShapeIndex({key: entry.shape for key, entry in self.entries.items() if key != DEFAULT_KEY})

    def _check(self, entry: Entry, check: Check | None) -> None:
        if entry.shape and tuple(entry.shape) != self.axes:
            raise InputError(
                f"its axes are ({', '.join(entry.shape)}), but the other keys have ({', '.join(self.axes)})."
            )
        if check:
            check(entry.config)
        elif self.axes and self.schema:
            self.schema.check(entry.config)


@dataclass(frozen=True, eq=False)
class Table:
    """Each platform's section. `source` names the file or folder in errors, and `len` counts all entries."""

    source: str
    platforms: Mapping[str, Section]

    def __len__(self) -> int:
        return sum(len(section.entries) for section in self.platforms.values())

    def find(self, device_name: str) -> Section | None:
        """A device's own entries: those of its very variant, or else those of its chip."""
        names = (device_name, variant_name(device_name), platform_name(device_name))
        return next((self.platforms[name] for name in names if name in self.platforms), None)

    def section(self, device_name: str) -> Section:
        """As `find`, but a device without entries is an error."""
        if found := self.find(device_name):
            return found
        raise InputError(
            f"{self.source} has no platform {platform_name(device_name)!r}, for the device {device_name!r}. "
            f"It has: {', '.join(self.platforms) or 'none'}. No device borrows another's configs: "
            "add this one with `qsabench tune`."
        )


@contextmanager
def locating_errors(source: str, platform: str, key: object) -> Iterator[None]:
    """Put the file, platform and key in front of any `InputError` that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: platform {platform!r}, key {key!r:.200}: {error}") from None
