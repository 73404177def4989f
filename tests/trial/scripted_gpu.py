"""A GPU on a scripted clock: launching costs the host, kernels run behind it, and every wait has a price."""

from contextlib import contextmanager

import numpy as np

from qsabench import Candidate, Case, Trial, arrays, clocks
from qsabench.arrays.numpy import NumpyArrays
from qsabench.checks.inputs import GuardedInputs
from qsabench.clocks.cupti import Span
from qsabench.clocks.device import DeviceClock
from qsabench.clocks.wall import WallClock
from qsabench.result.settings import Settings
from qsabench.trial.pipeline import run_trial
from qsabench.trial.setup import Setup


class OnCard(np.ndarray):
    pass


class Polled(np.ndarray):
    """Of a second library on the card, whose wait costs nothing."""


class Card:
    """Times are in microseconds. It is also the tracer, which makes each launch `tracing` dearer.

    A wait for over 100 µs of work costs `waking` more. Keeping a queued call in order takes a kernel
    of `ordering`.
    """

    current = None

    def __init__(self, monkeypatch, wait=200.0, tracing=None, waking=0.0, ordering=0.0):
        self.waking, self.ordering = waking, ordering
        self.host = self.busy_until = 1000.0
        self.wait, self.tracing, self.is_traced, self.spans, self.named = wait, tracing, False, [], False
        self.clock = WallClock(lambda: self.host * 1e3, tick_ns=1)
        monkeypatch.setattr(Card, "current", self)
        monkeypatch.setattr(
            arrays,
            "LIBRARIES",
            {__name__: f"{__name__}:CardArrays", "tests": f"{__name__}:PolledArrays", **arrays.LIBRARIES},
        )
        monkeypatch.setitem(clocks.CLOCKS, "device", f"{__name__}:CardClock")

    def launch(self, kernel, host=2.0, name="kernel"):
        self.host += host + (self.tracing if self.is_traced else 0)
        start = max(self.host, self.busy_until)
        self.busy_until = start + kernel
        if self.is_traced:
            self.spans.append(Span(int(start * 1e3), int(self.busy_until * 1e3), name))

    def function(self, *kernels, host=2.0):
        def double(x, *state):
            for number, kernel in enumerate(kernels):
                self.launch(kernel, host, f"kernel {number % 2}")
            return x * 2

        return double

    def collect(self):
        spans, self.spans = self.spans, []
        return spans, 0

    def setup(self, control, case=None, **settings):
        inputs = GuardedInputs([np.arange(1.0, 9.0).view(OnCard)])
        return Setup(Case(control=control, **case or {}), inputs, Settings(**settings), self.clock)

    def trial(self, control, candidate, case=None, **settings):
        blank = Trial(id="b/c", group="b", variant="c", status="skipped")
        setup = self.setup(control, case, **{"blocks": 8, "warmup": 2, **settings})
        return run_trial(blank, setup, Candidate(control), Candidate(candidate))


class CardArrays(NumpyArrays):
    array_type = OnCard

    def is_on_gpu(self, array):
        return True

    def evict(self, example):
        pass

    def submitter(self, example):
        return (lambda _: None) if Card.current.ordering else None

    def queue(self, example):
        return (
            (lambda _: Card.current.launch(Card.current.ordering, host=0)) if Card.current.ordering else None
        )

    def waiter(self, example):
        def wait(_):
            # Waiting for work that is done already costs a tenth as much.
            card = Card.current
            left = card.busy_until - card.host
            card.host += left + card.wait + card.waking * (left > 100) if left > 0 else card.wait / 10

        return wait

    def tiny_call(self, example):
        return lambda: Card.current.function(1.0)(example)


class PolledArrays(CardArrays):
    array_type = Polled

    def waiter(self, example):
        def wait(_):
            Card.current.host = max(Card.current.host, Card.current.busy_until)

        return wait


class CardClock(DeviceClock):
    @classmethod
    def unavailable(cls):
        return "this card has no tracer" if Card.current.tracing is None else None

    @classmethod
    @contextmanager
    def running(cls, wall):
        Card.current.is_traced = True
        try:
            yield cls(wall, Card.current)
        finally:
            Card.current.is_traced = False
