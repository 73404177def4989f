import json

import mlx.core as mx
import pytest

from qsabench import InputError, load_capture
from qsabench.capture.load import SAMPLE_FILE
from qsabench.capture.preparation import attend, prepare

LINEARS = ("qkv", "out", "fc1", "fc2")


def test_the_sample_is_small_real_and_awkward():
    sample = load_capture()
    assert SAMPLE_FILE.stat().st_size < 2e6
    assert (sample.recipe.origin, sample.recipe.model) == ("real", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert not any(name.endswith(".weight") for name in sample)
    assert sample.shape("q")[0] % 8
    assert sample.shape("k")[1] < sample.shape("q")[1]


def test_a_replay_of_the_sample_gives_its_recorded_attention_output():
    sample = load_capture()
    operands = (prepare(name, sample[name], sample.preparation()) for name in "qkv")
    output = attend(*operands, sample.scale, sample.recipe.causal)[0].swapaxes(0, 1).flatten(1)
    # Another machine's kernels round differently from those that recorded it.
    assert mx.abs(output - sample["out"]).max() <= 2**-5 * mx.abs(sample["out"]).max()


def test_the_sample_is_sized_by_back_end_and_says_so():
    whole = load_capture()["q"]
    cpu, gpu = (load_capture().sized_for(backend) for backend in ("cpu", "cuda"))
    assert mx.array_equal(cpu["q"], whole[:61])
    assert "61 of" in cpu.usage.notes[0]
    assert gpu["q"].shape[0] == gpu["rope_cos"].shape[0] >= 2048
    assert mx.array_equal(gpu["q"][-len(whole) :], whole)
    assert "repeated" in gpu.usage.notes[0]
    assert load_capture(tokens=400).sized_for("cpu").shape("fc1") == (400, 576)


def test_a_benchmark_cannot_change_the_capture_for_the_next():
    sample = load_capture()
    x = sample["v"]
    x *= 0
    assert mx.any(sample["v"])


def test_stand_in_weights_are_seeded_and_noted():
    sample = load_capture()
    assert [sample.weight_shape(name) for name in LINEARS] == [
        (960, 576),
        (576, 576),
        (3072, 576),
        (576, 1536),
    ]
    assert mx.array_equal(sample.weight("out"), load_capture().weight("out"))
    assert sample.usage.notes == ["Seeded random weights stand in for out.weight."]


def test_a_wrong_setting_is_named():
    with pytest.raises(InputError, match="Did you mean 'causal'"):
        load_capture(casual=True)
    with pytest.raises(InputError, match="tokens should be greater"):
        load_capture(tokens=0)
    with pytest.raises(InputError, match="scale should be less"):
        load_capture(scale=1e300)


def test_synthetic_h3_gives_its_shapes_without_generating_anything():
    before = mx.get_active_memory()
    capture = load_capture("synthetic-h3")
    capture.check_attention()
    assert (capture.recipe.origin, capture.recipe.causal) == ("synthetic", False)
    assert (capture.shape("k"), capture.dtype("k")) == ((4181, 56, 128), "bfloat16")
    weights = [capture.weight_shape(name) for name in LINEARS]
    assert weights == [(21504, 5376), (5376, 7168), (28672, 5376), (5376, 14336)]
    preparation = capture.preparation()
    assert (preparation.rope.width, list(preparation.norms)) == (96, ["q", "k"])
    assert mx.get_active_memory() - before < 2**23
    assert capture.sized_for("cpu") is capture
    assert "--set tokens=" in capture.usage.warnings["slow_backend"].message


@pytest.mark.parametrize("name", LINEARS)
def test_synthetic_h3_has_the_reference_files_ranges(reference, name):
    recorded = json.loads((reference / "m5pro_first_block.json").read_text())["activation_ranges"][name]
    capture = load_capture("synthetic-h3")
    typical = mx.abs(capture[name][:64].astype(mx.float32)).mean()
    assert capture.usage.ranges[name] == (recorded["shape"], recorded["max_abs"])
    assert typical < recorded["max_abs"] / 10


def test_synthetic_h3_does_not_depend_on_the_global_seed():
    found = []
    for seed in (1, 2):
        mx.random.seed(seed)
        found.append(load_capture("synthetic-h3")["q_norm"].tolist())
    assert found[0] == found[1]
