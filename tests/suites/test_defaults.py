"""What the built-in scenarios run when nothing is named, on mocked GPUs of several sizes."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.capture import enlarged
from qsabench.case.case import Fastest, resolve
from qsabench.jobs.flags import Flags, make_job
from qsabench.suites.attention import attention
from qsabench.suites.mpp import mpp
from qsabench.suites.qsa_attention import peak_bytes, qsa_attention
from qsabench.suites.qsa_select import qsa_select
from qsabench.suites.qsa_shapes import Shape
from qsabench.worker.session import Session

GIB = 2**30
DEVICES = {
    "H100": {"total_memory": 80 * GIB},
    "16 GB Mac": {"memory_size": 16 * GIB, "max_recommended_working_set_size": 16 * GIB * 2 // 3},
    "4 GB card": {"total_memory": 4 * GIB},
}


@pytest.fixture
def device(monkeypatch):
    """Mocks what the device says of itself. The work stays on the CPU."""
    with mx.stream(mx.cpu):
        yield lambda name: monkeypatch.setattr(mx, "device_info", lambda: DEVICES[name])


def opened(target, backend, **flags):
    session = Session()
    session.open(make_job(target, Flags(params={"backend": backend}, **flags)), None)
    return session.capture.name


@pytest.mark.parametrize("target", ["attention", "attention-prepare", "mpp"])
def test_only_a_gpu_with_no_capture_named_gets_the_large_sample(device, target):
    assert [opened(target, backend) for backend in ("cpu", "cuda", "metal")] == [
        "sample",
        *2 * ["sample-large"],
    ]
    assert opened(target, "cuda", capture="sample") == "sample"


def test_golden_records_stay_on_the_sample(cli):
    cli.write(
        "bench.py",
        """
        import qsabench

        @qsabench.benchmark()
        def named(capture):
            return qsabench.Case(control=print, candidates={capture.name: print})
        """,
    )
    cli.write("s.toml", 'suite = "bench.py"\ngpu_capture = "sample-large"')
    # Another back end's trials are skipped, but their ids show which capture was opened.
    backend = ("--set", f"backend={'cuda' if mx.metal.is_available() else 'metal'}")
    assert cli.json("list", "s.toml", *backend)["trials"][0]["id"] == "named/sample-large"
    process = cli.start("golden", "record", "s.toml", *backend, "--out", "g.jsonl")
    output = "".join(process.communicate(timeout=600))
    assert "named/sample" in output and "sample-large" not in output


@pytest.mark.parametrize(
    ("name", "q", "fc2"),
    [
        ("H100", (4181, 56, 128), (4181, 14336)),
        ("16 GB Mac", (2048, 32, 128), (2048, 7168)),
        ("4 GB card", (1024, 16, 128), (1024, 3584)),
    ],
)
def test_the_large_sample_suits_the_memory_and_keeps_the_trials(device, name, q, fc2):
    device(name)
    large, sample = qsabench.load_capture("sample-large"), qsabench.load_capture()
    assert (large.sized_for("cuda").shape("q"), large.shape("fc2")) == (q, fc2)
    assert f"{q[0]:,} tokens" in large.usage.notes[0] and "synthetic" in large.usage.notes[0]
    for backend, kernel in (("metal", "mpp"), ("cuda", "wgmma")):
        for operator in ("fc1", "fc2"):
            ours, theirs = (mpp(each, backend, operator).candidates[kernel] for each in (large, sample))
            assert [each.params for each in ours] == [each.params for each in theirs]
            assert all(large.shape(operator)[1] % each.params["tile"][2] == 0 for each in ours)


def test_each_size_has_its_own_digest(device):
    digests = {device(name) or qsabench.load_capture("sample-large").digest() for name in DEVICES}
    assert len(digests | {qsabench.load_capture().digest()}) == len(DEVICES) + 1


@pytest.mark.usefixtures("unfused")
def test_the_large_sample_has_real_values_a_norm_and_partial_rope(monkeypatch):
    monkeypatch.setattr(enlarged, "SIZES", [replace(enlarged.SIZES[-1], tokens=200, heads=2, hidden=2048)])
    large, sample = qsabench.load_capture("sample-large"), qsabench.load_capture()
    assert (large.recipe.origin, large.recipe.model) == ("real", sample.recipe.model)
    for name in sample:
        if not name.startswith("rope"):
            ours, real = (np.array(each[name].astype(mx.float32)) for each in (large, sample))
            ours, real = ours.reshape(200, -1), real.reshape(183, -1)
            rows, columns = np.indices(ours.shape)
            assert np.array_equal(ours, real[rows % 183, columns % real.shape[1]]), name
    preparation = large.preparation()
    assert (set(preparation.norms), preparation.rope.width) == ({"q", "k"}, 96)
    case = attention(large.changed(tokens=9), "cpu")
    trial = qsabench.measure(case.control, case.candidates["qkv"], *case.make_inputs(), blocks=1, budget=0.01)
    assert trial.status == "ok", trial.error


@pytest.mark.parametrize(
    ("context", "lane", "held_bytes"),
    [
        (131072, "dense_mask", 12_960_399_424),
        (131072, "gather_rows", 17_558_210_560),
    ],
)
def test_the_estimates_of_memory_cover_what_an_h100_held(context, lane, held_bytes):
    needs = peak_bytes(Shape.checked("cuda", 2048, context, None), mx.bfloat16)
    assert 1 < needs[lane] / held_bytes < 1.5


def test_a_16_gb_mac_skips_the_attention_that_does_not_fit(device):
    device("16 GB Mac")
    for selection in ("random", "all"):
        case = qsa_attention("metal", 2048, 131072, selection)
        assert isinstance(case.control, Fastest)
        # No inputs are needed to find that out.
        trial = qsabench.measure(case.control, print)
        assert trial.status == "skipped" and "GB to spare" in trial.error


def test_a_stock_form_that_does_not_fit_is_left_out_and_named(device, monkeypatch, unfused):
    needs = peak_bytes(Shape.checked("cpu", 8, 64, 16), mx.float32)
    assert needs["dense_mask"] < needs["gather_rows"] / 2
    monkeypatch.setattr(mx, "device_info", lambda: {"max_recommended_working_set_size": needs["gather_rows"]})
    case = qsa_attention("cpu", 8, 64, "random", topk=16)
    inputs = case.make_inputs()
    for entry in (case.control, case.candidates["dense_mask"], case.candidates["compiled"]):
        assert resolve(entry, inputs).implementation.startswith("dense mask")
    with pytest.raises(qsabench.Skip, match="GB to spare"):
        resolve(case.candidates["gather_rows"], inputs)
    assert "did not try the gathered rows" in resolve(case.candidates["fused"], inputs).warning


def test_the_largest_selection_fits_a_16_gb_mac_and_a_larger_one_is_skipped_on_a_small_card(device):
    device("16 GB Mac")
    assert qsa_select("metal", 2048, 131072).make_inputs()
    device("4 GB card")
    with pytest.raises(qsabench.Skip, match="GB to spare"):
        qsa_select("cuda", 2048, 262144).make_inputs()
