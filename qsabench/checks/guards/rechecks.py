"""Guards against a side that goes wrong only after many calls."""

from qsabench.checks.pair import Pair, Speeds, require_match
from qsabench.checks.poison import poison_free_buffers
from qsabench.checks.side import changed_inputs
from qsabench.result.trial import Caution

# The candidate is checked again up to this many times, within this share of the budget.
_MOST_RECHECKS = 8
_SHARE_OF_BUDGET = 0.02


def inputs_are_unchanged(pair: Pair, speeds: Speeds) -> list[Caution]:
    if pair.inputs.are_changed():
        raise changed_inputs("control or the candidate")
    return []


def outputs_still_match(pair: Pair, speeds: Speeds) -> list[Caution]:
    end = pair.wall.seconds() + _SHARE_OF_BUDGET * speeds.budget
    for _ in range(_MOST_RECHECKS):
        poison_free_buffers(pair.control.outputs.values())
        require_match(pair.compare(pair.candidate.again()), "Right at first, but wrong after the timing: ")
        if pair.wall.seconds() > end:
            break
    return []
