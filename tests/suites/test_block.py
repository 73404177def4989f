"""The `block` scenario, on a block small enough for any machine."""

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.case.case import resolve
from qsabench.suites.block import VARIANTS, block, block_weights, with_kernels
from qsabench.suites.block_steps import forward
from tests.compared import compare
from tests.metal_emulation.cases import floats
from tests.suites.test_defaults import DEVICES

pytestmark = pytest.mark.usefixtures("unfused")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with mx.stream(mx.cpu):
        yield


def by_definition(weights, x, modulation, index):
    """In NumPy, for a block with grouped heads, a causal mask and whole-head RoPE, as `sample` has."""
    linears = {name: floats(weight).T for name, weight in weights.linears.items()}
    x, modulation, norms, rope = (
        floats(x),
        floats(modulation)[:, :, np.array(index)],
        list(map(floats, weights.norms)),
        weights.preparation.rope,
    )

    def normed(x, at):
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + weights.preparation.eps) * norms[at]
        return x * (1 + modulation[at, 0]) + modulation[at, 1]

    def turned(y):
        (a, b), cos, sin = np.split(y, 2, -1), floats(rope.cos)[:, None], floats(rope.sin)[:, None]
        return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    projected = (normed(x, 0) @ linears["qkv"]).reshape(len(x), -1, weights.head_width)
    q, k, v = np.split(projected, np.cumsum(weights.heads[:2]), axis=1)
    k, v = (np.repeat(y, weights.heads[0] // weights.heads[1], axis=1) for y in (k, v))
    scores = np.tril(np.exp(np.einsum("thd,shd->hts", turned(q), turned(k)) * weights.scale))
    attended = np.einsum("hts,shd->thd", scores / scores.sum(-1, keepdims=True), v).reshape(len(x), -1)
    x = x + modulation[0, 2] * (attended @ linears["out"])
    gate, value = np.split(normed(x, 1) @ linears["fc1"], 2, -1)
    return x + modulation[1, 2] * (gate / (1 + np.exp(-gate)) * value @ linears["fc2"])


def test_every_form_and_variant_is_the_block():
    capture = qsabench.load_capture(tokens=3, dtype="float32")
    case, weights = block(capture, "cpu"), block_weights(capture, None)
    inputs = case.make_inputs()
    forms = [resolve(option, inputs).fn(*inputs) for option in case.control.options.values()]
    ours = [forward(with_kernels(name, apart=True), weights, *inputs) for name in VARIANTS]
    for y in [*forms, *ours, case.reference(*inputs)]:
        np.testing.assert_allclose(floats(y), by_definition(weights, *inputs), atol=1e-4)


def test_quantised_weights_reach_every_side():
    capture = qsabench.load_capture(tokens=2, dtype="float32")
    case = block(capture, "cpu", bits=8)
    inputs = case.make_inputs()
    truth, close = {"y": case.reference(*inputs)}, qsabench.Tolerance(relative_rmse=1e-4)
    assert compare(truth, {"y": block(capture, "cpu").reference(*inputs)}, close).problem
    for entry in (case.control, case.candidates["all"], case.candidates["dequantize"]):
        assert compare(truth, {"y": resolve(entry, inputs).fn(*inputs)}, close).problem is None


def test_int8_stays_near_the_block_and_is_not_called_the_control():
    case = block(qsabench.load_capture(tokens=3, dtype="float32"), "cpu", int8=True)
    inputs = case.make_inputs()
    truth = {"y": case.reference(*inputs)}
    for _, entry in case.entries():
        candidate = resolve(entry, inputs)
        found = {"y": candidate.fn(*inputs)}
        assert not entry.params and not candidate.same_as_control
        assert compare(truth, found, candidate.tolerance).problem is None
        assert compare(truth, found, qsabench.Tolerance(relative_rmse=1e-3)).problem


def test_a_variant_says_what_it_runs():
    case = block(qsabench.load_capture(tokens=3), "cpu")
    candidate = resolve(case.candidates["swiglu"], case.make_inputs())
    assert (candidate.implementation, candidate.same_as_control) == ("plain MLX: swiglu", True)


def test_it_fits_a_16_gb_mac_and_is_skipped_on_a_small_card(monkeypatch):
    capture = qsabench.load_capture("synthetic-h3")
    monkeypatch.setattr(qsabench.Capture, "_load", lambda self, name: mx.zeros(self.shape(name)))
    monkeypatch.setattr(mx, "device_info", lambda: DEVICES["16 GB Mac"])
    assert [x.shape for x in block(capture, "metal").make_inputs()] == [
        (4181, 5376),
        (2, 3, 6, 5376),
        (4181,),
    ]
    monkeypatch.setattr(mx, "device_info", lambda: DEVICES["4 GB card"])
    with pytest.raises(qsabench.Skip, match=r"GB.*sample-large"):
        block(capture, "cuda").make_inputs()


@pytest.mark.parametrize("bits", [3, 8.0, "8"])
def test_other_bits_are_refused(bits):
    with pytest.raises(qsabench.InputError, match="Choose from: 8, 4"):
        block(qsabench.load_capture(), "cpu", bits)


def test_the_command(cli):
    small = ("--set", "backend=cpu", "--set", "tokens=2", "--blocks", 1, "--warmup", 0, "--budget", 0.1)
    trials = cli.json("run", "block", "--variant", "all", *small, env={"MLX_DISABLE_COMPILE": "1"})["trials"]
    assert [(each["id"], each["status"]) for each in trials] == [
        ("block/all", "ok"),
        ("block/all[bits=8]", "ok"),
    ]
