import json

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.case.case import resolve
from qsabench.kernels.matmul.plain import QuantizedWeight
from qsabench.machine.backend import active_backend
from qsabench.suites.mpp import mpp

ON_CPU = ("run", "mpp", "--set", "backend=cpu", "--set", "tokens=19", "--blocks", 1, "--warmup", 0)


def test_the_metal_grid_is_the_reference_files(cli, reference):
    def configurations(entries):
        return sorted((each["operator"], each["tile"], each["simdgroups"], each["walk"]) for each in entries)

    recorded = json.loads((reference / "m5pro_first_block.json").read_text())["trials"]
    if mx.metal.is_available() and "simdgroup" in mpp(qsabench.load_capture(), "metal", "fc1").candidates:
        pytest.skip("on this GPU the listing has the fallback kernel's tiles too")
    listed = cli.json("list", "mpp", "--set", "backend=metal", "--capture", "synthetic-h3")
    expected = configurations(trial for trial in recorded if trial["group"] == "mpp")
    assert len(expected) == 60
    assert configurations(each["params"] for each in listed["trials"] if each["variant"] == "mpp") == expected


def test_every_tile_runs_on_the_cpu(cli):
    trials = cli.json(*ON_CPU)["trials"]
    assert {trial["status"] for trial in trials} == {"ok"}
    assert len({trial["id"] for trial in trials}) == len(trials) > 4
    assert {trial["params"]["operator"] for trial in trials} == {"fc1", "fc2"}
    assert {trial["params"]["walk"] for trial in trials} == {0, 8}


def judged(case, entry, inputs):
    checks = {"tolerance": case.tolerance, "reference": case.reference}
    return qsabench.measure(case.control, entry, *inputs, **checks, blocks=1, warmup=0)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights(bits):
    # The CPU's case is in float32, which a GPU would multiply as TF32.
    with mx.stream(mx.cpu):
        case = mpp(qsabench.load_capture(tokens=19), "cpu", "out", bits=bits, group_size=32)
        inputs = case.make_inputs()
        assert resolve(case.control, inputs).implementation == "mx.quantized_matmul"
        for _, entry in case.entries():
            trial = judged(case, entry, inputs)
            assert (trial.status, trial.error) == ("ok", None)
            assert trial.candidate.reference_error < 1e-5


@pytest.mark.skipif(active_backend() == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights_with_this_gpus_kernels(bits):
    case = mpp(qsabench.load_capture(tokens=256), active_backend(), "fc2", bits=bits)
    inputs = case.make_inputs()
    for name, entries in case.candidates.items():
        trial = judged(case, entries[0], inputs)
        # A card may lack what a kernel needs, but every one can decode and multiply.
        assert trial.status in (("ok",) if name == "dequantize" else ("ok", "skipped")), trial.error


def test_int8_is_held_against_the_exact_product():
    backend = active_backend()
    case = mpp(qsabench.load_capture(tokens=19), backend, "fc2", int8=True)
    trial = judged(case, next(case.entries())[1], case.make_inputs())
    assert trial.status in (("ok",) if backend == "cpu" else ("ok", "skipped")), trial.error
    assert case.shape["weights"] == "int8"
    assert list(mpp(qsabench.load_capture(), "metal", "fc2", int8=True).candidates) == ["mpp_int8"]


def test_the_plain_int8_candidate_has_the_products_gradient():
    with mx.stream(mx.cpu):
        case = mpp(qsabench.load_capture(tokens=3, dtype="float32"), "cpu", "out", int8=True)
        x, weight = case.make_inputs()
        product = resolve(case.candidates["int8"][0], (x, weight)).fn
        found, exact = mx.grad(lambda x: product(x, weight).sum())(x)[0], weight.sum(axis=0)
        assert mx.linalg.norm(found - exact) < 0.02 * mx.linalg.norm(exact)


def test_a_tuning_can_pick_stock():
    assert mpp(qsabench.load_capture(), "cpu", "fc2").space.configs[0] == {"variant": "stock"}


def test_the_reference_decodes_and_multiplies_without_rounding_to_bfloat16():
    with mx.stream(mx.cpu):
        capture = qsabench.load_capture(tokens=5)
        assert mpp(capture, "cuda", "out").reference is None
        case = mpp(capture, "cuda", "out", bits=8)
        x, weight = case.make_inputs()
        assert isinstance(weight, QuantizedWeight) and x.dtype == mx.bfloat16
        found = np.array(case.reference(x, weight))
        x, scales, biases = (
            np.array(each.astype(mx.float32), float) for each in (x, weight.scales, weight.biases)
        )
    decoded = np.array(weight.packed).view(np.uint8) * scales.repeat(64, axis=1) + biases.repeat(64, axis=1)
    np.testing.assert_allclose(found, x @ decoded.T, atol=1e-5 * np.abs(found).max())


@pytest.mark.parametrize(
    ("architecture", "kept"), [("applegpu_g13g", True), ("applegpu_g16s", True), ("applegpu_g17s", False)]
)
def test_a_mac_without_matrix_units_keeps_the_simdgroup_grid_beside_mpp(monkeypatch, architecture, kept):
    monkeypatch.setattr(mx, "device_info", lambda: {"architecture": architecture})
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.delattr(mx.metal, "is_nax_available", raising=False)
    monkeypatch.setattr("qsabench.kernels.matmul.metal.mpp_unavailable", lambda: None)
    candidates = mpp(qsabench.load_capture(), "metal", "fc1").candidates
    assert ("mpp" in candidates, "simdgroup" in candidates) == (True, kept)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"operator": "fc3"}, "operator=fc3"),
        ({"int8": 1}, "int8=1"),
        ({"bits": 3}, "bits=3"),
        ({"bits": 8, "group_size": 128}, "576 wide"),
        ({"kernel": "wgmma"}, "kernel=wgmma"),
    ],
)
def test_a_choice_that_cannot_work_is_named(options, words):
    with pytest.raises(qsabench.InputError, match=words):
        mpp(qsabench.load_capture(), "cpu", **{"operator": "fc1"} | options)
