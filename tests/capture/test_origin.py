"""Only a model's own activations are called real, and recording leaves MLX's settings alone."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import qsabench
from tests.commands import call

BENCH = """
import mlx.core as mx, qsabench

@qsabench.benchmark()
def made_up():
    return qsabench.Case(inputs=(mx.random.normal((8, 8)),), control=mx.tanh)

@qsabench.benchmark()
def shaped(capture):
    return qsabench.Case(inputs=(mx.random.normal(capture.shape("fc2")),), control=mx.tanh)

@qsabench.benchmark()
def recorded(capture):
    return qsabench.Case(inputs=lambda: (capture["fc2"],), control=mx.tanh)
"""


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        (["--filter", "made_up/*"], None),
        (["--filter", "shaped/*"], "No activations were read"),
        (["--filter", "*d*ed/*", "--filter", "made_up/*"], "Inputs of recorded: sample, real activations"),
        (["--filter", "recorded/*", "--capture", "c.safetensors"], "Inputs: c.safetensors, activations."),
    ],
)
def test_random_inputs_are_not_called_real(tmp_path, monkeypatch, capfd, flags, note):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bench.py").write_text(BENCH)
    qsabench.save_capture("c.safetensors", {"fc2": mx.random.normal((8, 8))})
    call("run", "bench.py", *flags, "--blocks", 2, "--warmup", 0, "--repeats", 1)
    shown = " ".join(capfd.readouterr().out.split())
    assert note in shown if note else "activations" not in shown
    assert ("real activations" in shown) == ("real" in (note or ""))


@pytest.mark.parametrize("switch", [mx.disable_compile, mx.enable_compile])
def test_recording_leaves_compile_as_it_was(switch):
    def traces():
        calls = []
        compiled = mx.compile(lambda x: (calls.append(1), x + 1)[1])
        compiled(mx.ones(2)), compiled(mx.ones(2))
        return len(calls)

    restore = mx.enable_compile if traces() == 1 else mx.disable_compile
    try:
        switch()
        before = traces()
        qsabench.record(nn.Sequential(nn.Linear(4, 4)), mx.ones((2, 4)))
        assert traces() == before
    finally:
        restore()
