"""A head's outputs against its base's, on several inputs. The head saves them, and the base judges."""

import math
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from qsabench.arrays.exchange import StoredLeaves, load_leaves, save_leaves
from qsabench.arrays.fingerprint import digest_of
from qsabench.checks.attempts import Fatal, Refused
from qsabench.checks.changes import Rank
from qsabench.checks.failure import Failed
from qsabench.checks.inputs import CannotVary
from qsabench.checks.judge import Judge
from qsabench.checks.numerics import Numerics
from qsabench.checks.pair import Pair
from qsabench.checks.state import state_part
from qsabench.checks.structure import other_structure
from qsabench.checks.survey import Rival, Survey
from qsabench.checks.variations import GIVEN, NEXT_CALL, Kind, Variation
from qsabench.jobs.gate.requests import WarmTrial
from qsabench.result.trial import Side
from qsabench.trial.checking import seconds_for_inputs
from qsabench.trial.setup import Setup
from qsabench.worker.session import Session

_OUTPUTS = "outputs"
# In place of outputs, a folder of this name says that the head crashed on an input.
_FATAL = "fatal"
# The head draws each input twice, since a difference counts only if it repeats.
_DRAWS = 2


def save_outputs(session: Session, folder: str, states: bool, varies: bool) -> None:
    """Save the outputs for the other worker. Without `states`, one more step's outputs take their place.

    With `varies`, those on other inputs are saved too.
    """
    warm = session.held(WarmTrial)
    shutil.rmtree(Path(folder, _OUTPUTS), ignore_errors=True)
    for name, judge in _judges(warm.pair, states).items():
        save_leaves(judge.control.first, _folder_of(Path(folder, _OUTPUTS, name), GIVEN))
        if varies:
            _save_others(judge, warm.setup, Path(folder, _OUTPUTS, name))


def compare_outputs(session: Session, folder: str, states: bool, varies: bool) -> dict[Side, Numerics] | None:
    """The other worker's saved outputs against this one's, by this one's tolerance and reference.

    Gives None if `states` were to be compared, and differ in structure with no fault to be seen.
    """
    pair, found, are_unlike = session.held(WarmTrial).pair, {}, False
    has_own_candidate = Path(folder, _OUTPUTS, "candidate").exists()
    for name, judge in _judges(pair, states, has_own_candidate).items():
        # A head whose candidate is its control has saved only that.
        saved = Path(folder, _OUTPUTS, name)
        saved = saved if saved.exists() else saved.with_name("control")
        theirs = _saved(saved, GIVEN)
        if other_structure(state_part(judge.control.first), state_part(theirs)):
            found[name], are_unlike = judge.compare_unlike_states(theirs), True
            continue
        found[name] = judge.compare(judge.given, theirs)
        if varies and not found[name].problem:
            found[name] = _on_others(judge, pair, saved, theirs.bits) or found[name]
    found.setdefault("candidate", found["control"])
    return None if are_unlike and not any(each.problem for each in found.values()) else found


def _judges(pair: Pair, states: bool, both: bool = False) -> dict[Side, Judge]:
    """For each arm, a judge whose control is that arm. Without `both`, equal arms share one."""
    judges: dict[Side, Judge] = {"control": pair.judge}
    if both or not pair.candidate.given.is_same_as(pair.control.given):
        judges["candidate"] = pair.judge.held_to(pair.candidate)
    return judges if states else {name: judge.without_state for name, judge in judges.items()}


def _save_others(judge: Judge, setup: Setup, folder: Path) -> None:
    end, has_moved = setup.wall.seconds() + _DRAWS * seconds_for_inputs(setup), False
    # The base may draw random numbers where the head has stopped doing so.
    for variation in dict.fromkeys([NEXT_CALL, *judge.variations]):
        is_needed = variation.rank is Rank.ALWAYS or (variation.kind is Kind.ANY and not has_moved)
        for draw in range(_DRAWS if variation.operands else 1):
            if (is_needed and not draw) or (variation.rank <= Rank.USUAL and setup.wall.seconds() < end):
                bits = _save(judge, variation.drawn_again(draw), folder)
                has_moved |= bool(variation.change and bits and bits != judge.control.kept.bits)


def _save(judge: Judge, variation: Variation, folder: Path) -> str | None:
    with suppress(CannotVary, Refused), judge.on(variation):
        try:
            outputs = judge.attempts.run(judge.control, variation)
        except Fatal:
            _folder_of(folder, variation).joinpath(_FATAL).mkdir(parents=True)
            raise
        save_leaves(outputs, _folder_of(folder, variation))
        return outputs.bits
    return None


def _on_others(judge: Judge, pair: Pair, folder: Path, bits: str) -> Numerics | None:
    """The first difference on another input, if there is one."""
    saved = [each for each in judge.variations if _folder_of(folder, each).exists()]
    survey = Survey(judge, Rival(partial(_saved, folder), bits), saved, pair.wall.seconds, is_strict=True)
    try:
        survey.try_most_telling()
        survey.try_others(math.inf)
    except Failed as failed:
        return replace(failed.failure.numerics or Numerics(None), problem=failed.failure.message)
    return None


def _saved(folder: Path, variation: Variation) -> StoredLeaves:
    if not (own := _folder_of(folder, variation)).exists():
        raise CannotVary
    if own.joinpath(_FATAL).exists():
        raise Fatal
    return load_leaves(own)


def _folder_of(folder: Path, variation: Variation) -> Path:
    return folder / digest_of([variation.key])
