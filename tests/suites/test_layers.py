"""The `layers` scenario, and the table that its grid gave for the H100."""

import mlx.core as mx
import pytest

import qsabench
from qsabench.kernels.matmul import routes
from qsabench.kernels.matmul.plain import Epilogue
from qsabench.suites.layers import layers
from qsabench.tables.keys import encode_key


@pytest.mark.parametrize("layer", ["dense+swiglu:32x64", "q4+residual:16x96"])
def test_every_form_computes_the_layer(layer, unfused):
    with mx.stream(mx.cpu):
        case = layers("cpu", layer, 5, "float32")
        for _, entry in case.entries():
            trial = qsabench.measure(
                case.control, entry, *case.make_inputs(), reference=case.reference, blocks=1, warmup=0
            )
            assert trial.status == "ok" and trial.candidate.reference_error < 1e-5


def test_the_shipped_table_is_the_grid():
    cases = [layers("cuda", **point) for point in layers.for_tuning().points("cuda")]
    entries = qsabench.read_table(routes.SHIPPED).section("NVIDIA H100 80GB HBM3").entries
    assert set(entries) == {encode_key(case.shape) for case in cases}
    assert all(entries[encode_key(case.shape)].config["variant"] in case.candidates for case in cases)


@pytest.mark.parametrize(("device", "variant"), [("NVIDIA H100 PCIe", "kernel"), ("Apple M5 Pro", "stock")])
def test_only_an_h100_takes_its_picks(device, variant, monkeypatch, tmp_path):
    monkeypatch.setenv("QSABENCH_LAYERS", str(tmp_path / "absent.json"))
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": device})
    assert routes.tuned(Epilogue.SWIGLU, "q4", 12288, 5120, 500).variant == variant
    assert routes.tuned(Epilogue.SWIGLU, "dense", 12288, 5120, 1).variant == "stock"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"layer": "64x64"}, "as in q4"),
        ({"layer": "q4:64x40"}, "width in 32s"),
        ({"layer": "dense+swiglu:63x64"}, "even height"),
        ({"layer": "q7:64x64"}, "as in q4"),
        ({"tokens": 0}, "tokens=0"),
        ({"dtype": "int8"}, "dtype=int8"),
    ],
)
def test_a_shape_that_cannot_work_is_named(given, words):
    with pytest.raises(qsabench.InputError, match=words):
        layers("cpu", **{"layer": "q4:64x64", "tokens": 1} | given)
