"""Finding the best stock path for a shape, which depends on the back end as well."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx

import qsabench

_SECONDS = 0.05
# A challenger must win by this, so that equal paths do not swap places from run to run.
_MARGIN = 1.02


def fastest(paths: Sequence[qsabench.Candidate], inputs: Sequence[Any]) -> qsabench.Candidate:
    """The winner of short races. The inputs are bound first, so that no race has to hash them."""
    best, *others = paths
    # Paths round differently, so a golden record needs the same one every time.
    if os.environ.get("QSABENCH_GOLDEN"):
        return best
    for other in others:
        race = qsabench.measure(partial(best.fn, *inputs), partial(other.fn, *inputs), budget=_SECONDS)
        if race.speedup is None:
            raise RuntimeError(f"{other.implementation} could not race {best.implementation}: {race.error}")
        best = other if race.speedup > _MARGIN else best
    return best


def compiled(path: qsabench.Candidate) -> qsabench.Candidate:
    return qsabench.Candidate(mx.compile(path.fn), implementation=f"{path.implementation}, under mx.compile")
