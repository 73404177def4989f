"""Reading a table from a file or a folder."""

from os import PathLike
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.files import reading
from qsabench.tables.layouts import is_result, read_json, recognise
from qsabench.tables.table import Check, Section, Table


def read_table(path: str | PathLike[str], *, check: Check | None = None) -> Table:
    """Read a file of platforms, one platform's file, or a folder of those.

    `check` is called with each config, and its `InputError` gains the file, platform and key. Without it,
    a table of a known schema is checked against that, and other configs need only be objects.
    """
    path = Path(path)
    sections: dict[str, Section] = {}
    for file in files_of(path):
        data = read_json(file)
        if file != path and is_result(data):
            continue
        for platform, configs in recognise(file, data).platforms.items():
            if platform in sections:
                raise InputError(f"{path}: two files have the platform {platform!r}. Name one, as {file}.")
            sections[platform] = Section.of(str(file), platform, configs, check)
    if path.is_dir() and not sections:
        raise InputError(f"{path} holds no config table. Name a table, or a folder of <platform>.json files.")
    return Table(str(path), sections)


def files_of(path: Path) -> list[Path]:
    """A file itself, or the JSON files of a folder, less hidden ones."""
    with reading(path):
        return sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]
