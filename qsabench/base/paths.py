"""Paths compared as files. Their text cannot tell: links rename them, and a Mac's disk ignores case."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_SEPARATORS = r"\s:;,'\"=()<>|&"
# A path begins after a separator, after a compiler's flag such as -I, or in a file URL.
_START = re.compile(rf"(?:(?<![^{_SEPARATORS}])|(?<=-[A-Za-z])|(?<=file://))/(?!/)")
_END = re.compile(rf"[{_SEPARATORS}]|$")
_LONGEST_PATH = 1024


def within(path: str | Path, folder: str | Path) -> Path | None:
    """`path` relative to `folder`, if it leads there or is a link there. Only `folder` has to exist."""
    for form in map(Path, dict.fromkeys([os.path.realpath(path), os.path.abspath(path)])):  # noqa: PTH100
        for parent in (form, *form.parents):
            with contextlib.suppress(OSError):
                if parent.samefile(folder):
                    return form.relative_to(parent)
    return None


def paths_in(text: str) -> Iterator[tuple[int, int]]:
    """Where the absolute paths are in a variable or a command.

    A name may hold a space or a comma, so each path goes on for as long as the disk has such a name.
    """
    end = 0
    for start in (found.start() for found in _START.finditer(text)):
        if start >= end:
            rest = text[start : start + _LONGEST_PATH]
            stops = [found.start() for found in _END.finditer(rest)]
            end = start + max(stops, key=lambda stop: _known_length(rest[:stop]))
            yield start, end


def _known_length(path: str) -> int:
    """How much of the text names something that exists."""
    while path and not os.path.lexists(path):
        path = path.rpartition("/")[0]
    return len(path)
