"""The guards against a candidate that is right on every input, and still not what it seems.

A guard raises `Failed` to end the trial, or returns warnings. They run in the order listed.
"""

from collections.abc import Callable

from qsabench.checks.guards import hidden_state, outputs
from qsabench.checks.pair import Pair, Speeds
from qsabench.result.trial import Caution

BEFORE_TIMING: list[Callable[[Pair], list[Caution]]] = [hidden_state.state_is_in_sight]
AFTER_TIMING: list[Callable[[Pair, Speeds], list[Caution]]] = [
    hidden_state.answers_are_not_stored,
    outputs.take_work,
]
