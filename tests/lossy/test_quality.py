"""The errors along a loop, the floor, and the runs that cannot be judged."""

import base64
import sys
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import qsabench
from qsabench import InputError
from qsabench.checks.failure import Failed
from qsabench.cli.lossy import swept_values
from qsabench.jobs.lossy.plan import QualityPlan, order_of
from qsabench.jobs.lossy.verdict import failure_of
from qsabench.lossy.inputs import with_inputs_for
from qsabench.lossy.pictures import picture_of
from qsabench.models.load import load
from qsabench.models.request import ModelRequest
from qsabench.models.variant import patch_in
from qsabench.result.settings import Settings
from tests.lossy.toy import pairs_of, quality_from, setting_of


def four_bits(model):
    nn.quantize(model, 32, 4)


def test_the_figures_are_those_of_a_plain_script(toy, exact_float32):
    metrics = pytest.importorskip("skimage.metrics")
    quality, module = quality_from(pairs_of(setting_of(four_bits))), sys.modules["toy"]

    def steps(seed, patch):
        mx.random.seed(0)
        model = module.build()[0]
        patch(model)
        mx.random.seed(seed)
        inputs = module.build()[1]
        mx.random.seed(seed)
        return [np.array(each) for each in module.sample(model, *inputs)]

    runs = [(steps(seed, lambda _: None), steps(seed, four_bits)) for seed in (0, 1)]
    errors = [list(map(metrics.normalized_root_mse, *run)) for run in runs]
    psnr = [metrics.peak_signal_noise_ratio(ours[-1], theirs[-1]) for ours, theirs in runs]
    cosines = [np.vdot(a[-1], b[-1]) / np.linalg.norm(a[-1]) / np.linalg.norm(b[-1]) for a, b in runs]
    assert quality.by_step == pytest.approx(np.mean(errors, axis=0), rel=1e-4)
    assert (quality.psnr_db, quality.cosine) == pytest.approx((min(psnr), min(cosines)), rel=1e-5)
    assert quality.worst_seed["psnr_db"] == quality.picture.seed == np.argmin(psnr)
    assert quality.times_floor > 100 and not quality.within_floor
    assert len(quality.floor_by_step) == 5 and 0 < max(quality.floor_by_step) < 1e-4


def test_the_same_sums_in_another_order_are_within_the_floor(toy):
    def flipped(layer):
        return lambda x: x[:, ::-1] @ layer.weight[:, ::-1].T + layer.bias

    pairs = pairs_of(setting_of(lambda model: qsabench.replace_modules(model, "blocks.*.up", flipped)))
    quality = quality_from(pairs)
    assert quality.within_floor and quality.relative_rmse > 0
    assert failure_of(pairs, quality, must_be_within=True) is None


def test_a_step_cache_starts_each_loop_afresh(toy):
    def cache(model):
        kept = []
        return lambda x: (kept or kept.append(model(x)) or kept)[0]

    pairs = pairs_of(setting_of(cache), seeds=(0, 1, 0))
    quality = quality_from(pairs[:2])
    assert quality.by_step[0] == 0 < quality.by_step[1]
    assert failure_of(pairs, quality, must_be_within=False) is None
    assert "add --lossy" in failure_of(pairs, quality, must_be_within=True).message


def test_state_in_a_module_that_the_patch_imports_starts_afresh(toy):
    toy("counting.py", "CALLS = []")
    toy(
        "cache.py",
        "from counting import CALLS\npatch = lambda m: lambda x: m(x) * len(CALLS.append(0) or CALLS)",
    )
    first, second = pairs_of(setting_of(patch_in("cache.py")), seeds=(0, 0))
    assert first.apart == second.apart and first.apart.result.relative_rmse > 0


def test_state_that_outlives_a_loop_and_unseeded_noise_are_invalid(toy):
    calls = []

    def keeps(model):
        return lambda x: model(x) * (1 + len(calls.append(0) or calls) / 100)

    for setting, words in (
        (setting_of(keeps), "keeps state"),
        (setting_of(four_bits, "unseeded"), "no seed"),
    ):
        pairs = pairs_of(setting, seeds=(0, 0))
        failure = failure_of(pairs, quality_from(pairs[:1]), must_be_within=False)
        assert failure.status == "invalid" and words in failure.message


def test_each_array_has_its_own_figures(toy):
    def spoils_audio(model):
        denoise = model.denoise
        model.denoise = lambda x: denoise(x) + (mx.arange(12)[:, None] >= 8)

    quality = quality_from(pairs_of(setting_of(spoils_audio, "by_method")))
    video, audio = (quality.by_array[f"output.{name}"] for name in ("video", "audio"))
    assert video.by_step == [0] * 4 and video.psnr_db is None and min(video.floor_by_step) > 0
    assert quality.by_step == audio.by_step and quality.psnr_db == audio.psnr_db
    assert quality.picture is None


@pytest.mark.parametrize(
    ("change", "words"), [(lambda y: y * mx.nan, "NaN"), (lambda y: y[None], r"other shapes: output \[1, 12")]
)
def test_nan_and_other_shapes_are_mismatches(toy, change, words):
    setting = setting_of(lambda model: lambda x: change(model(x)), "once")
    with pytest.raises(Failed, match=words) as raised:
        pairs_of(setting)
    assert raised.value.failure.status == "mismatch"


@pytest.mark.parametrize(
    ("loop", "words"),
    [
        ("plain", "is no generator: it returned array"),
        ("empty", "yielded nothing"),
        ("no_inputs", "cannot take the model and its inputs"),
        ("sampel", "Did you mean 'sample'"),
    ],
)
def test_a_bad_loop_gets_one_message(toy, loop, words):
    with pytest.raises(InputError, match=words):
        pairs_of(setting_of(four_bits, loop))


def test_a_seed_draws_noise_again_even_if_the_function_seeds_itself(toy):
    toy(
        "fixed.py",
        """
        import mlx.core as mx, toy

        def build():
            model, (x,) = toy.seeds_itself()
            return model, (x, mx.linspace(1, 0, 50), mx.arange(40)), {"scale": 2.0}
        """,
    )
    loaded = load("fixed.py:build")
    first, second = (with_inputs_for(loaded, seed) for seed in (0, 1))
    assert [bool(mx.array_equal(*each)) for each in zip(first.inputs, second.inputs, strict=True)] == [
        0,
        1,
        1,
    ]
    assert second.inputs[0].std().item() == pytest.approx(1, abs=0.1)
    assert second.model is loaded.model and second.keywords == {"scale": 2.0}


def test_a_sweep_goes_to_the_patches_that_take_it(toy):
    toy("other.py", "def patch(model, *, every=2): pass")
    settings = {"model": "toy.py:build", "patch": ["quantise.py", "other.py", "int8"]}
    asked = ModelRequest.of(settings | {"sweep": swept_values(["bits=4, 8,4", "every=2"])})
    assert asked.keywords == {"quantise": [{"bits": 4}, {"bits": 8}], "other": [{"every": 2}], "int8": [{}]}
    with pytest.raises(InputError, match=r"does not take 'bit'\. It takes: bits, every"):
        ModelRequest.of(settings | {"sweep": {"bit": [4]}})
    assert swept_values(["mode=affine,0.5,True", "tile=[1,2],[3,4]"]) == {
        "mode": ["affine", 0.5, True], "tile": [[1, 2], [3, 4]],
    }  # fmt: skip
    for text in ("bits", "bits=", "=4"):
        with pytest.raises(InputError, match="NAME=A,B"):
            swept_values([text])


def test_the_runs_are_counterbalanced_and_repeat_the_first_seed():
    plan, settings = QualityPlan(), Settings(seed=7)
    pairs = range(plan.fewest_pairs)
    assert [plan.seed_of(pair, settings) for pair in pairs] == [7, 8, 9, 7]
    order = [side for pair in pairs for side in order_of(pair, settings)]
    assert "".join("A" if side == "control" else "B" for side in order) == "ABBABAAB"


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((1, 3, 16, 24), (16, 24)),
        ((16, 24, 1), (16, 24)),
        ((1, 9, 16, 24, 3), (16, 96)),
        ((1, 3, 9, 16, 24), (16, 96)),
        ((1024, 1024, 4), (256, 256)),
        ((2, 77, 64), None),
    ],
)
def test_images_and_videos_are_found_in_any_layout(shape, size):
    black = np.zeros(shape, np.uint8)
    picture = picture_of({"output": black}, {"output": black + 51}, seed=0)
    assert (picture and (picture.height, picture.width)) == size
    if picture:
        assert set(base64.b64decode(picture.candidate)) == {51} and picture.largest == pytest.approx(0.2)


def test_each_seed_reads_another_passage_of_the_users_text(llama, write):
    write("mine.txt", "\ufeffthe ferry left late\r\nand the café tide " * 3)
    loaded = ModelRequest.of({"model": llama, "text": "mine.txt"}).loaded
    assert loaded.tokens(4).tolist() == [[1, 2, 3, 4]]
    assert replace(loaded, passage=1).tokens(4).tolist() != [[1, 2, 3, 4]]
    with pytest.raises(InputError, match="has no text"):
        ModelRequest.of({"model": llama, "text": write("blank.txt", " \n")})
