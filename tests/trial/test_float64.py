"""MLX has float64 only on its CPU streams, whatever the default device is."""

from contextlib import contextmanager

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.arrays import adapter, chunks
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.variations import variations_of
from tests.conftest import ON_GPU

VALUES = np.random.default_rng(0).standard_normal((5, 9))


@pytest.fixture
def x(monkeypatch):
    """An array of several pieces. Without a GPU, its operators are made to refuse as a GPU's would."""
    monkeypatch.setattr(chunks, "HOST_PIECE", 16)
    real_stream, streams = mx.stream, []

    @contextmanager
    def stream(device):
        streams.append(device)
        try:
            with real_stream(device):
                yield
        finally:
            streams.pop()

    def refusing(method):
        def call(array, *args):
            if array.dtype == mx.float64 and not streams:
                raise ValueError("float64 is not supported on the GPU")
            return method(array, *args)

        return call

    if not ON_GPU:
        monkeypatch.setattr(mx, "stream", stream)
        for name in ("__getitem__", "__setitem__", "__mul__", "__add__", "__abs__", "reshape"):
            monkeypatch.setattr(mx.array, name, refusing(getattr(mx.array, name)))
    return mx.array(VALUES, dtype=mx.float64)


@pytest.mark.parametrize(("factor", "status"), [(2, "ok"), (2.001, "mismatch")])
def test_a_trial(x, factor, status):
    sides = (lambda x: mx.add(x, x, stream=mx.cpu)), (lambda x: mx.multiply(x, factor, stream=mx.cpu))
    trial = qsabench.measure(*sides, x, blocks=2, warmup=1)
    assert trial.status == status, trial.error


def test_inputs_are_changed_and_restored(x):
    inputs = GuardedInputs([x])
    variations = [each for each in variations_of(inputs.operands, False, True) if each.change]
    for variation in variations:
        with inputs.varied(variation, 0):
            assert inputs.are_changed() and x.dtype == mx.float64
    assert variations and not inputs.are_changed() and x.tolist() == VALUES.tolist()


def test_a_duplicate_has_the_same_values(x):
    assert adapter("mlx.core").duplicate(x).tolist() == VALUES.tolist()
