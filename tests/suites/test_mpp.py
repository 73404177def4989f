import json

import mlx.core as mx
import pytest

import qsabench
from qsabench.case.case import resolve
from qsabench.kernels.matmul import metal
from qsabench.suites.mpp import mpp

ON_CPU = ("run", "mpp", "--set", "backend=cpu", "--set", "tokens=19", "--blocks", 1, "--warmup", 0)


def test_the_metal_grid_is_the_reference_files(cli, reference):
    def configurations(entries):
        return sorted((each["operator"], each["tile"], each["simdgroups"], each["walk"]) for each in entries)

    recorded = json.loads((reference / "m5pro_first_block.json").read_text())["trials"]
    if mx.metal.is_available() and metal.mpp_unavailable():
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


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_weights(bits):
    case = mpp(qsabench.load_capture(tokens=19), "cpu", "out", bits=bits, group_size=32)
    inputs = case.make_inputs()
    assert resolve(case.control, inputs).implementation == "mx.quantized_matmul"
    for _, entry in case.entries():
        trial = qsabench.measure(case.control, entry, *inputs, tolerance=case.tolerance, blocks=1, warmup=0)
        assert (trial.status, trial.error) == ("ok", None)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"operator": "fc3"}, "operator=fc3"),
        ({"bits": 3}, "bits=3"),
        ({"bits": 8, "group_size": 128}, "576 wide"),
        ({"kernel": "wgmma"}, "kernel=wgmma"),
    ],
)
def test_a_choice_that_cannot_work_is_named(options, words):
    with pytest.raises(qsabench.InputError, match=words):
        mpp(qsabench.load_capture(), "cpu", **{"operator": "fc1"} | options)
