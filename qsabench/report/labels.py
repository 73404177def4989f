"""Shortening a table's labels, which repeat the names of their parameters in every row."""

import re
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size

_WITH_PARAMS = re.compile(r"([^\[]*)\[(\w+=.*)\]")


def without_names(heading: str, labels: Sequence[str]) -> tuple[str, str, list[str]]:
    """What all labels share, a heading that names the rest, and each label as values under those names."""
    rows = [_fields(heading, label) for label in labels]
    keys = dict.fromkeys(key for row in rows for key in row)
    columns = {key: [row.get(key, "") for row in rows] for key in keys}
    shared = [key for key, values in columns.items() if len(set(values)) == 1]
    if len(shared) == len(columns):
        shared.remove(heading)
    widths = {key: max(map(cell_len, [key, *columns[key]])) for key in columns if key not in shared}
    names, *lines = (
        " ".join(set_cell_size(row.get(key, ""), size) for key, size in widths.items()).rstrip()
        for row in [{key: key for key in widths}, *rows]
    )
    # Every name is padded, so that the heading counts as wide as the values under it.
    lines = [set_cell_size(line, max(cell_len(line), cell_len(names))) for line in lines]
    if len(columns) == 1 or max(map(cell_len, lines)) >= max(map(cell_len, labels)):
        return "", heading, list(labels)
    return ", ".join(f"{key}={columns[key][0]}" for key in shared), names, lines


def _fields(heading: str, label: str) -> dict[str, str]:
    if not (found := _WITH_PARAMS.fullmatch(label)):
        return {heading: label}
    pairs = (pair.partition("=") for pair in re.split(r",(?=\w+=)", found[2]))
    # A space tells a parameter from a heading of the same name.
    return {heading: found[1]} | {f"{key} " if key == heading else key: value for key, _, value in pairs}
