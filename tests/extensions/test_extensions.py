"""Each kind of extension is one new file and one registering line."""

import numpy as np
import pytest

import qsabench
from qsabench.arrays import LIBRARIES
from qsabench.checks import guards
from qsabench.checks.failure import Failed
from qsabench.clocks import CLOCKS
from qsabench.jobs.flags import Flags, make_job
from qsabench.result.trial import Caution
from qsabench.worker.client import WorkerClient
from qsabench.worker.process import Launch
from tests.conftest import PYTHONPATH
from tests.extensions import fake_job, fake_library
from tests.extensions.fake_clock import costing
from tests.jobs.helpers import STEPS
from tests.jobs.scripted import codes

X = np.arange(1.0, 9.0)


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(LIBRARIES, fake_library.__name__, f"{fake_library.__name__}:LazyArrays")
    monkeypatch.setitem(CLOCKS, "work", "tests.extensions.fake_clock:WorkClock")


def lazily(ms, function):
    return lambda x: x.apply(costing(ms, function))


def measure(control, candidate, *inputs):
    return qsabench.measure(control, candidate, *inputs, clock="work", blocks=8, warmup=1)


def test_a_new_clock_times_a_trial():
    trial = measure(costing(3, np.sqrt), costing(1, np.sqrt), X)
    assert (trial.clock, trial.verdict, trial.speedup) == ("work", "faster", pytest.approx(3))


def test_a_new_library_is_waited_for_compared_and_guarded():
    x = fake_library.array(X)
    trial = measure(lazily(4, np.sqrt), lazily(2, np.sqrt), x)
    assert (trial.control.median_ms, trial.candidate.median_ms) == pytest.approx((4, 2))
    assert measure(lazily(4, np.sqrt), lazily(2, np.cbrt), x).status == "mismatch"
    remembered = measure(lazily(4, np.sqrt), costing(1, lambda _: fake_library.array(np.sqrt(X))), x)
    assert remembered.status == "invalid" and "cached answer" in remembered.error


def test_a_new_guard_is_heard(monkeypatch):
    def too_good(pair, speeds):
        return [Caution(code="too_good", message="No error at all.")] if not pair.numerics.max_abs else []

    monkeypatch.setattr(guards, "AFTER_TIMING", [*guards.AFTER_TIMING, too_good])
    assert "too_good" in codes(measure(costing(1, np.sqrt), costing(1, np.sqrt), X))


def test_a_new_job_s_requests_are_served_and_fail_in_one_way(cli):
    job = make_job(str(cli.write("bench.py", STEPS)), Flags())
    with WorkerClient(job, Launch(environment={"PYTHONPATH": PYTHONPATH})) as client:
        assert client.ask(fake_job.list_shapes, 0) == fake_job.Shapes([(64,)])
        with pytest.raises(Failed, match="qsabench itself raised KeyError") as raised:
            client.ask(fake_job.misbehave, crash=False)
        assert raised.value.failure.origin == "qsabench" and client.is_running
        with pytest.raises(Failed, match="The worker aborted") as raised:
            client.ask(fake_job.misbehave, crash=True)
        assert raised.value.failure.status == "error" and not client.is_running
        assert client.ask(fake_job.list_shapes, 0).inputs == [(64,)]
