"""Choosing among tied configs, so that a table is small and does not follow the noise."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import groupby, takewhile

from qsabench.tables.keys import decode_key

# Configs that serve nearly as many shapes as the best count as equal, and the first declared wins.
_NEARLY = 0.9


Choices = Mapping[str, Collection[int]]


def choose(ties: Choices, near: Choices) -> dict[str, int]:
    """A config for each shape key: few in all, each in long runs along the last axis.

    `near` are those that measured within the threshold without being shown to be. One is taken only where
    that spares the table a config.
    """
    kept = _cover(ties, near)
    ties = {key: tied if set(tied).intersection(kept) else near[key] for key, tied in ties.items()}
    picks: dict[str, int] = {}
    for _, row in groupby(sorted(ties, key=_place), key=lambda key: _place(key)[:-1]):
        keys = list(row)
        while keys:
            runs = {config: list(takewhile(lambda key: config in ties[key], keys)) for config in kept}  # noqa: B023
            config = max(kept, key=lambda each: len(runs[each]))
            picks |= dict.fromkeys(runs[config], config)
            keys = keys[len(runs[config]) :]
    return picks


def _cover(ties: Choices, near: Choices) -> list[int]:
    """A small set of configs with one for every shape, the most useful first."""
    kept: list[int] = []
    open_ties = list(ties.values())
    while open_ties:
        served = Counter(config for tied in open_ties for config in tied)
        most = max(served.values())
        kept.append(min(config for config, count in served.items() if count >= _NEARLY * most))
        open_ties = [tied for tied in open_ties if kept[-1] not in tied]
    for config in reversed(kept.copy()):
        others = set(kept) - {config}
        if all(others.intersection([*tied, *near[key]]) for key, tied in ties.items()):
            kept.remove(config)
    return kept


def _place(key: str) -> list[tuple[bool, float | str]]:
    """Text sorts first, whatever its axis, so that only the last number moves within a row."""
    return sorted(((not isinstance(v, str), v) for v in decode_key(key).values()), key=lambda pair: pair[0])
