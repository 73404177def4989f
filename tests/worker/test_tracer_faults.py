"""A fault that comes from tracing MLX's CUDA graphs costs a worker, and not the trial."""

import mlx.core as mx
import pytest

from qsabench.arrays.mlx_streams import OwnStreams

BENCHMARK = """
import contextlib, itertools, os, signal
import mlx.core as mx, qsabench
from qsabench.arrays.mlx import MlxArrays
from qsabench.clocks import cupti, device
from qsabench.trial import timing

def fault(*_):
    MlxArrays.check_device = fault
    raise RuntimeError("unspecified launch failure")

class Tracer(contextlib.nullcontext):
    starts, unavailable = itertools.count(1000, 2000), staticmethod(lambda: None)

    def __enter__(self):
        return self

    def collect(self):
        if {when}:
            {fault}
        return [cupti.Span(start := next(self.starts), start + 1000)], 0

device.Tracer, timing.clocks_for = Tracer, lambda *_: ["device"]

@qsabench.benchmark()
def work():
    return qsabench.Case(inputs=(mx.arange(8.0),), control=mx.square, candidates={{"ours": lambda x: x * x}})
"""
WITH_GRAPHS = 'os.environ["MLX_USE_CUDA_GRAPHS"] != "0"'


def trial_with(cli, when, fault, code):
    cli.write("bench.py", BENCHMARK.format(when=when, fault=fault))
    flags = "--blocks", 1, "--set", "backend=cpu", "--clock", "device"
    found = cli.json("run", "bench.py", *flags, code=code, env={"MLX_USE_CUDA_GRAPHS": "1"})
    return found["trials"][0]


@pytest.mark.parametrize("fault", ["fault()", "os.abort()", "signal.raise_signal(signal.SIGSEGV)"])
def test_the_trial_is_taken_again_without_graphs(cli, fault):
    trial = trial_with(cli, WITH_GRAPHS, fault, code=0)
    assert trial["status"] == "ok" and "cuda_graphs_off" in [each["code"] for each in trial["warnings"]]


@pytest.mark.parametrize(
    ("when", "fault", "named"), [("True", "fault()", "launch failure"), (WITH_GRAPHS, "1 / 0", "by zero")]
)
def test_a_fault_that_stays_or_that_spares_the_device_is_an_error(cli, when, fault, named):
    trial = trial_with(cli, when, fault, code=1)
    assert trial["status"] == "error" and named in trial["error"]


def test_traced_streams_are_drained_when_a_trial_raises(monkeypatch):
    """CUPTI detaches next, and the trial's error is the one to report."""
    drained, streams = [], OwnStreams()

    def broken(stream):
        drained.append(stream)
        raise RuntimeError

    own = streams.moved("side", lambda _: mx.default_stream(mx.default_device()))(1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(mx, "synchronize", broken)
        with streams.in_use():
            raise ZeroDivisionError
    assert (len(drained), own in drained) == (2, True)
