"""Ranking a patch's modules, and leaving some of them stock."""

import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import pytest

import qsabench
from benchmarks.lossy_rates import outcome
from qsabench import InputError, kernels
from qsabench.lossy.by_module import effects_by_module
from qsabench.lossy.choosing import modules_to_spare
from tests.lossy.toy import pairs_of, setting_of

LAYERS = {f"blocks.{at}.{name}" for at in range(3) for name in ("up", "down")}
BLOCKS = {f"blocks.{at}" for at in range(3)}


def replaces(model):
    nn.quantize(model, 32, 4)


def changes_classes(model):
    kernels.accelerate(model, int8=True)


def writes_to_weights(model):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight[:] = layer.weight.astype(mx.bfloat16).astype(mx.float32)


def wraps_blocks(model):
    qsabench.replace_modules(model, "blocks.*", lambda block: lambda x: block(x) + 0.1 * (block(x) - x))


def edits_a_class(model):
    sys.modules["toy"].Block.__call__ = lambda self, x: x + 1.1 * self.down(nn.silu(self.up(x)))


def wraps_the_model(model):
    replaces(model)
    return lambda x: model(x)


PATCHES = [
    *((patch, LAYERS) for patch in (replaces, changes_classes, writes_to_weights, wraps_the_model)),
    *((patch, BLOCKS) for patch in (wraps_blocks, edits_a_class)),
]


@pytest.mark.parametrize(("patch", "paths"), PATCHES)
def test_each_way_of_patching_is_ranked_and_can_be_spared(toy, patch, paths):
    effects = outcome(effects_by_module(setting_of(patch), 0))
    assert {each.path for each in effects} == paths and effects[0].path.startswith("blocks.1")
    assert all(each.error > 0 and each.saved_ms is not None for each in effects)
    assert Path("loops").read_text() == "."

    def error(spared):
        (pair,) = pairs_of(setting_of(lambda model: qsabench.patch_except(model, patch, spared), "once"), [0])
        return pair.apart.result.relative_rmse

    assert error(paths) == 0
    alone = outcome(effects_by_module(setting_of(patch, "once"), 0))[-1]
    assert error(paths - {alone.path}) == pytest.approx(alone.error)


@pytest.mark.parametrize("loop", ["by_method", "compiled"])
def test_a_sampler_that_calls_a_method_or_compiles_is_ranked_too(toy, loop):
    effects = outcome(effects_by_module(setting_of(replaces, loop), 0))
    assert all(each.saved_ms is not None for each in effects)
    assert {each.path for each in effects} == LAYERS and effects[0].path.startswith("blocks.1")


def test_just_enough_is_spared_for_other_seeds(toy):
    ranked = [each.path for each in outcome(effects_by_module(setting_of(replaces), 0))]

    def worst(spared):
        setting = setting_of(lambda model: qsabench.patch_except(model, replaces, spared))
        return max(pair.apart.result.relative_rmse for pair in pairs_of(setting, (50, 51)))

    limit = 0.6 * worst([])
    setting = setting_of(replaces, tolerance=qsabench.Tolerance(relative_rmse=limit))
    spared = outcome(modules_to_spare(setting, ranked, 0, 3))
    assert spared == ranked[: len(spared)] and worst(spared) <= limit < 1.25 * worst(spared[:-1])


def test_no_choice_mends_a_change_to_the_whole_model(toy):
    setting = setting_of(
        lambda model: lambda x: 2 * model(x), tolerance=qsabench.Tolerance(relative_rmse=0.01)
    )
    assert outcome(effects_by_module(setting, 0)) == []
    assert outcome(modules_to_spare(setting, [], 0, 3)) is None


def test_a_path_that_is_gone_is_refused():
    with pytest.raises(InputError, match=r"Did you mean 'layers\.0'"):
        qsabench.patch_except(nn.Sequential(nn.Linear(64, 2)), "int8", ["layers.1"])
