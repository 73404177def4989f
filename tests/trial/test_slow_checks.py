"""A compilation or a stall during the checks changes no finding."""

from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from qsabench import Candidate, Case, Trial
from qsabench.checks import attempts
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.time_limit import TimedOut
from qsabench.result.settings import Settings
from qsabench.trial.pipeline import run_trial
from qsabench.trial.setup import Setup
from qsabench.worker import last_attempt
from tests.jobs.scripted import Machine, codes

BLANK = Trial(id="b/c", group="b", variant="c", status="skipped")
POSITIVE = np.random.default_rng(0).random((2, 16), np.float32)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()

    @contextmanager
    def time_limit(seconds):
        start = machine.clock.seconds()
        yield
        if machine.clock.seconds() - start > seconds:
            raise TimedOut

    monkeypatch.setattr(attempts, "time_limit", time_limit)
    return machine


def findings(machine, sides, x, kind_of=lambda _: None):
    """Each side takes 10 s over the first input of each kind, apart from the given one's."""

    def call(function, kinds, x):
        is_new = kind_of(x) not in kinds
        kinds.add(kind_of(x))
        return machine.taking(1e4 if is_new else 1e-3, function)(x)

    control, candidate = (Candidate(partial(call, side, {kind_of(x)})) for side in sides)
    setup = Setup(Case(control=control), GuardedInputs([x]), Settings(blocks=1, clock="wall"), machine.clock)
    trial = run_trial(BLANK, setup, control, candidate)
    return trial.status, "narrow" in codes(trial), trial.inputs_checked, trial.inputs_refused


def test_a_better_sum_passes_while_the_control_compiles_for_wider_floats(machine):
    sides, x = (lambda x: x.cumsum(-1)[:, -1], lambda x: x.sum(-1)), np.tile(POSITIVE, 4096)
    assert findings(machine, sides, x, lambda x: x.dtype)[:2] == ("ok", False)


@pytest.mark.parametrize("kind_of", [lambda x: x.strides, lambda x: x.min() < 0], ids=["strides", "stall"])
def test_no_input_is_lost(machine, kind_of):
    sides = np.abs, lambda x: x + 0
    quick = findings(machine, sides, POSITIVE)
    assert quick[:2] == ("ok", True)
    assert findings(machine, sides, POSITIVE, kind_of) == quick


@pytest.mark.parametrize(("seconds", "blamed"), [(600, None), (-1, "name")])
def test_a_trials_timeout_is_blamed_on_an_input_only_past_its_own_limit(tmp_path, seconds, blamed):
    with (tmp_path / "stacks").open("w+b") as file:
        try:
            last_attempt.note(file.fileno(), "name", seconds)
            assert last_attempt.noted(file.fileno(), only_if_overdue=True) == blamed
            assert last_attempt.noted(file.fileno(), only_if_overdue=False) == "name"
        finally:
            last_attempt.note(file.fileno(), None, 0)
