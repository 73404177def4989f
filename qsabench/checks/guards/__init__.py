"""The guards against a candidate that looks right or quick without being so.

A guard raises `Failed` to end the trial, or returns warnings. They run in the order listed.
"""

from collections.abc import Callable

from qsabench.checks.guards import buffers, cached, hidden_state, outputs, rechecks
from qsabench.checks.pair import Pair, Speeds
from qsabench.result.trial import Caution

BEFORE_TIMING: list[Callable[[Pair], list[Caution]]] = [
    outputs.show_something,
    hidden_state.state_is_in_sight,
    buffers.shared_buffers_are_written,
]
AFTER_TIMING: list[Callable[[Pair, Speeds], list[Caution]]] = [
    rechecks.inputs_are_unchanged,
    rechecks.outputs_still_match,
    outputs.take_work,
    cached.answer_is_not_cached,
]
