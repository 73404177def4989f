"""Prefill and decode give the logits of one pass over the whole text."""

import mlx.core as mx
import pytest

from qsabench import Tolerance, measure
from qsabench.models import phases, variant
from qsabench.models.calls import ROOT, watching
from qsabench.models.load import load
from qsabench.models.variant import stock
from tests.models.trials import only


@pytest.mark.parametrize(("prompt", "piece"), [(1, 2048), (9, 2048), (9, 3)])
def test_the_caches_are_real(llama, monkeypatch, prompt, piece):
    monkeypatch.setattr(phases, "_PIECE", piece)
    loaded = load(llama)
    loaded.model.set_dtype(mx.float32)
    whole = loaded.model(loaded.tokens(prompt + 4))[0]
    first = only(phases.Prefill(loaded, prompt).outputs(stock(loaded)))
    decode = phases.Decode(loaded, prompt, 3)
    assert mx.allclose(first, whole[: prompt + 1], atol=0.02)
    for _ in range(2):
        assert mx.allclose(
            mx.concatenate(list(decode.outputs(stock(loaded)).values())), whole[prompt + 1 :], atol=0.02
        )


def test_prefill_makes_the_calls_that_mlx_lm_makes_before_its_first_token(llama):
    from mlx_lm.generate import generate_step

    loaded, lengths = load(llama), []

    def around(call):
        if call.path == ROOT:
            lengths.append(call.args[0].shape[1])
        return call.proceed()

    prefill = phases.Prefill(loaded, 9)
    with watching(loaded.model, around):
        next(generate_step(loaded.tokens(9)[0], loaded.model))
        prefill.outputs(stock(loaded))
    assert lengths == 2 * [8, 1, 1]


def test_decode_does_not_pay_again_for_the_cache_that_prefill_grew(llama):
    loaded = load(llama)
    decode, model = phases.Decode(loaded, 256, 2), stock(loaded)
    text, state = decode.arguments(model)
    room = state.cache[0].keys.shape
    decode.step(model, text, state)
    assert (state.cache[0].keys.shape, state.cache[0].offset) == (room, 258)


def test_a_mac_pins_a_language_model_as_mlx_lm_does(llama, write, monkeypatch):
    monkeypatch.setattr(variant, "device_info", lambda: {"max_recommended_working_set_size": 7})
    monkeypatch.setattr(mx, "set_wired_limit", (limits := []).append)
    stock(load("net.py:build"))
    assert not limits
    stock(load(llama))
    assert limits == [7]


def test_the_steps_of_a_run_are_the_rows_of_its_logits():
    def side(flipped):
        def step(logits, count):
            count["steps"] = count.get("steps", 0) + 1
            return -logits if count["steps"] == flipped else logits

        return step

    logits, limits = mx.array([[0.0, 1.0]]), Tolerance(top1=0.7)
    trial = measure(side(0), side(2), logits, state=dict, steps=4, tolerance=limits, blocks=1)
    assert (trial.status, trial.top1, trial.kl) == ("ok", 0.75, pytest.approx(0.4621 / 4, rel=1e-3))


def test_a_long_prompt_is_compared_on_the_largest_of_each_group(llama, monkeypatch):
    loaded = load(llama)
    whole = only(phases.Prefill(loaded, 9).outputs(stock(loaded)))
    monkeypatch.setattr(phases, "_VALUES_KEPT", 10 * 3)
    monkeypatch.setattr(phases, "_FEWEST_COLUMNS", 1)
    kept = only(phases.Prefill(loaded, 9).outputs(stock(loaded)))
    assert mx.array_equal(kept, mx.stack([whole[:, at::3].max(axis=1) for at in range(3)], axis=1))
