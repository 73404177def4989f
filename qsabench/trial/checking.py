"""A trial's checks: `check` before the timing, and `check_again` after it. A gate and a race use them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from qsabench.arrays import loaded
from qsabench.arrays import settings as process_settings
from qsabench.arrays.exchange import StoredLeaves
from qsabench.arrays.walk import Role, objects_in
from qsabench.base.privacy import scrub
from qsabench.case.case import Candidate, resolve
from qsabench.checks import guards
from qsabench.checks.attempts import Refused
from qsabench.checks.changes import Rank
from qsabench.checks.failure import Failed, fail, users_code
from qsabench.checks.judge import Judge
from qsabench.checks.leaks import refuse_leaks
from qsabench.checks.numerics import Numerics
from qsabench.checks.pair import Pair, Speeds
from qsabench.checks.poison import poison_free_buffers
from qsabench.checks.side import BoundSide, changed_inputs
from qsabench.checks.survey import Rival, Survey
from qsabench.checks.variations import GIVEN, Variation
from qsabench.result import warnings as known
from qsabench.result.trial import Caution
from qsabench.trial.gradients import check_gradients
from qsabench.trial.setup import Setup

# The other inputs get this share of the budget, and at least this many seconds.
_SHARE_FOR_INPUTS, _LEAST_SECONDS = 0.05, 0.25
# The candidate is checked again up to this many times, within this share of the budget. With a fixed number
# of blocks, the rechecks follow that.
_MOST_RECHECKS, _RECHECKS_A_BLOCK, _SHARE_FOR_RECHECKS = 300, 16, 0.05


@contextmanager
def inputs_kept(setup: Setup, *sides: object) -> Iterator[None]:
    """A block for a trial's steps. However it ends, the inputs hold their own values afterwards.

    So do the running statistics of the modules among them and behind `sides`, which an edge would spoil.
    """
    held = objects_in((setup.inputs.values, sides), Role.HELD)
    restores = [restore for each in held for x in loaded() if (restore := x.statistics_saved(each))]
    try:
        yield
    except BaseException:
        setup.inputs.restore()
        raise
    finally:
        for restore in restores:
            restore()


def check(
    setup: Setup, judge: Judge, candidate: Candidate, *, varies: bool = True, is_strict: bool = False
) -> Pair:
    """Make the candidate's first run, and raise `Failed` unless it agrees on the inputs that matter most.

    Without `varies`, only the given inputs are tried. With `is_strict`, a difference on an edge fails too.
    """
    varies = varies and not candidate.is_same_as(judge.control.given)
    if varies:
        judge.try_control()
    before = process_settings.snapshot()
    poison_free_buffers(judge.control.outputs.values())
    side = setup.bind("candidate", candidate, judge.control.gradients)
    refuse_leaks(before, side.run, judge.control.run)
    unstored = Numerics(None)
    if not judge.can_compare_state(side):
        if side.kind_of_state is judge.control.kind_of_state:
            _require_match(judge, judge.compare_unlike_states(side.first))
        else:
            unstored = judge.compare_own_state(side)
        judge, side = judge.without_state, side.without_state()
    _require_match(judge, numerics := judge.compare(judge.given, side.first))
    _require_match(judge, unstored)
    rebuilt = partial(_rebuilt, setup, side) if candidate.entry else None
    rival = Rival(partial(_run_on, judge, side), side.kept.bits, rebuilt)
    survey = Survey(judge, rival, judge.variations if varies else None, setup.wall.seconds, is_strict)
    pair = Pair(judge, side, numerics, survey, setup.wall, before)
    for guard in guards.BEFORE_TIMING:
        pair.warnings.extend(guard(pair))
    pair.survey.try_most_telling()
    return pair


def check_again(pair: Pair, setup: Setup, speeds: Speeds) -> None:
    """Try the candidate again now that it has been timed, and then on the other inputs."""
    settings = setup.settings
    if setup.inputs.are_changed():
        raise changed_inputs("control or the candidate")
    refuse_leaks(pair.settings, pair.candidate.run, pair.control.run)
    most = min(_MOST_RECHECKS, _RECHECKS_A_BLOCK * (settings.blocks or _MOST_RECHECKS))
    recheck_s, others_s = _SHARE_FOR_RECHECKS * settings.budget, seconds_for_inputs(setup)
    if pair.control.is_slow and pair.candidate.is_slow:
        # Slow sides get only the runs that fit in those shares of their timing, and one recheck.
        block_s = 2 * (pair.control.quickest_run_seconds + pair.candidate.quickest_run_seconds)
        timing_s = min(settings.budget, block_s * (settings.blocks or math.inf))
        most = max(1, min(most, int(_SHARE_FOR_RECHECKS * timing_s / pair.candidate.quickest_run_seconds)))
        others_s = others_s if _SHARE_FOR_INPUTS * timing_s > block_s / 2 else 0
    pair.survey.recheck(most, recheck_s)
    pair.survey.try_others(others_s, Rank.USUAL)
    for guard in guards.AFTER_TIMING:
        pair.warnings.extend(guard(pair, speeds))
    check_gradients(pair, setup, only_asked=True)


def seconds_for_inputs(setup: Setup) -> float:
    return max(_LEAST_SECONDS, _SHARE_FOR_INPUTS * setup.settings.budget)


def warnings_of(pair: Pair) -> list[Caution]:
    """What the checks could not show, and what they found besides."""
    survey, extents = pair.survey, pair.judge.given.extents
    found: list[Caution] = [known.StateUnchecked()] if pair.control.takes_extra_step else []
    # A state often has parts that are still empty or zero.
    blank = {place: each for place, each in extents.items() if place in survey.blank}
    outputs = {place: each for place, each in blank.items() if place.role is not Role.STATE}
    for kind, places in (
        (known.NoFiniteOutput, [place for place, each in blank.items() if each.count and not each.finite]),
        (known.EmptyOutput, [place for place, each in outputs.items() if not each.count]),
        (known.ZeroOutput, [place for place, each in outputs.items() if each.finite]),
    ):
        if places:
            found.append(kind(paths=[scrub(str(place)) for place in places]))
    if unopened := [*pair.judge.inputs.unopened, *pair.control.unopened, *pair.candidate.unopened]:
        found.append(known.UnopenedObjects(places=list(map(scrub, dict.fromkeys(unopened)))))
    if survey.narrow:
        names, first = [each.variation.name for each in survey.narrow], survey.narrow[0].numerics.problem
        found.append(known.Narrow(inputs=names, problem=scrub(first or "")))
    if survey.dependent:
        found.append(known.DependentInputs(inputs=survey.dependent, arrays=survey.read_alone))
    return found + pair.warnings


def _require_match(judge: Judge, numerics: Numerics) -> None:
    if numerics.problem:
        judge.check_control_repeats()
        raise fail("mismatch", numerics.problem, numerics=numerics, counterexample=GIVEN.name)


def _run_on(judge: Judge, side: BoundSide, variation: Variation) -> StoredLeaves:
    poison_free_buffers(judge.control.outputs.values())
    return side.again() if variation is GIVEN else judge.attempts.run(side, variation)


def _rebuilt(setup: Setup, side: BoundSide, _: Variation) -> StoredLeaves:
    """The outputs of a `Deferred` that is built from the inputs as they are now."""
    assert side.given.entry
    try:
        with users_code("set-up"):
            candidate = resolve(side.given.entry, setup.inputs.values)
        return side.running(candidate).again()
    except Failed as failed:
        raise Refused(failed.failure.message) from None
