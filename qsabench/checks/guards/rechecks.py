"""Guards against a side that goes wrong only after many calls."""

from qsabench.checks.guards.buffers import rewritten_outputs
from qsabench.checks.pair import Pair, Speeds, require_match
from qsabench.checks.poison import poison_free_buffers, poisoned
from qsabench.checks.side import changed_inputs
from qsabench.result.trial import Caution

# The candidate is checked again up to this many times, within this share of the budget. With a fixed number
# of blocks, the rechecks follow that.
_MOST_RECHECKS, _RECHECKS_A_BLOCK = 300, 16
_SHARE_OF_BUDGET = 0.05


def inputs_are_unchanged(pair: Pair, speeds: Speeds) -> list[Caution]:
    if pair.inputs.are_changed():
        raise changed_inputs("control or the candidate")
    return []


def outputs_still_match(pair: Pair, speeds: Speeds) -> list[Caution]:
    end = pair.wall.seconds() + _SHARE_OF_BUDGET * speeds.budget
    # A reused buffer still holds the right answer when a call fails to write it.
    reused = rewritten_outputs(pair)
    for _ in range(min(_MOST_RECHECKS, _RECHECKS_A_BLOCK * (speeds.blocks or _MOST_RECHECKS))):
        with poisoned(reused):
            poison_free_buffers(pair.control.outputs.values())
            outputs = pair.candidate.again()
        if (found := pair.compare(outputs)).problem:
            pair.judge.check_control_repeats()
            require_match(found, "Right at first, but wrong after the timing: ")
        if pair.wall.seconds() > end:
            break
    return []
