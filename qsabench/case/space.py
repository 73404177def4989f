"""The configurations of one kernel, for `tune` to choose among."""

import copy
import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from qsabench.base.errors import InputError

MOST_CONFIGS = 10_000

Config = dict[str, Any]
Build = Callable[[Config], Any]


class Space:
    """`build(config)` returns the callable, `Candidate` or `Deferred` for a config, or raises `Skip`.

    The configs are each of `configs` with every combination of `fields`. They hold what JSON can, and
    `build` gets them as a table gives them back, with lists for tuples. One `build` function is called
    once for each config, however many cases use it.
    """

    def __init__(
        self, build: Build, /, *, configs: Iterable[Mapping[str, Any]] = ({},), **fields: Iterable[Any]
    ) -> None:
        if not callable(build):
            raise TypeError("A Space's first argument should be a function of a config.")
        for name, values in fields.items():
            if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
                raise TypeError(f"Space: {name} should be a list of values, such as [{values!r}].")
        listed, *axes = (
            list(itertools.islice(each, MOST_CONFIGS + 1)) for each in (configs, *fields.values())
        )
        if math.prod(map(len, (listed, *axes))) > MOST_CONFIGS:
            raise InputError(
                f"A Space has more than the limit of {MOST_CONFIGS:,} configs. Narrow its fields."
            )
        combinations = [dict(zip(fields, row, strict=True)) for row in itertools.product(*axes)]
        every = [{**config, **combination} for config in listed for combination in combinations]
        if not any(every):
            raise TypeError("A Space needs configs. Give it fields, as in threads=[64, 128], or configs=.")
        self.build = build
        self.configs: list[Config] = list({identity(each): _stored(each) for each in every}.values())

    def built(self, config: Config) -> Any:
        """What `build` gives for `config`. A failure is remembered too: it can take as long as success."""
        known, key = _builds(self.build), identity(config)
        if key not in known:
            try:
                known[key] = self.build(copy.deepcopy(config))
            except Exception as error:
                known[key] = error
        if isinstance(known[key], Exception):
            raise known[key]
        return known[key]


def identity(config: Mapping[str, Any]) -> str:
    """Equal for configs that are equal in a table."""
    try:
        return json.dumps(config, sort_keys=True, allow_nan=False, default=_number)
    except (TypeError, ValueError):
        raise TypeError(
            f"A config should hold only numbers, strings, bools and lists, as a table does: {config!r}."
        ) from None


def _number(value: object) -> object:
    if not isinstance(value, np.generic):
        raise TypeError
    return value.item()


def _stored(config: Config) -> Config:
    return dict(json.loads(json.dumps(config, default=_number)))


# Bounded, because a function that is defined inside a benchmark is a new one for every case.
@lru_cache(maxsize=4)
def _builds(build: Build) -> dict[str, Any]:
    return {}
