"""Modules as users have them: with keywords, as plain functions, with arguments, and in torch."""

from dataclasses import replace

import pytest

from qsabench import InputError
from qsabench.models.layouts import layouts, relative_error
from qsabench.models.load import load
from qsabench.models.other_model import in_the_place_of
from tests.conftest import ON_GPU, ROOT
from tests.models.trials import remarks, trials

# A GPU rounds the operands of float32 products to TF32.
ROUNDING = 1e-4 if ON_GPU else 1e-6
ORIGINAL = """
import torch
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act, self.drop = nn.GroupNorm(2, 8, eps=1e-6), nn.SiLU(), nn.Dropout(0.0)
        self.conv, self.gate = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    def forward(self, x):
        h = self.drop(self.act(self.norm(x)))
        return x + self.conv(h) * self.gate(h).sigmoid()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
    def forward(self, x, gain): return {"sample": self.blocks(x * gain)}
def build():
    torch.manual_seed(1)
    model = Net()
    for block in model.blocks:
        nn.init.normal_(block.norm.weight)
    return model, (torch.randn(1, 8, 6, 6),), {"gain": 3}
"""
PORT = """
import mlx.core as mx, mlx.nn as nn, original
class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.GroupNorm(2, 8, eps=1e-6, pytorch_compatible=True), nn.SiLU()
        self.conv, self.gate = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    def __call__(self, x):
        h = self.act(self.norm(x))
        return x + mx.sigmoid(self.gate(h)) * self.conv(h)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [Unit(), Unit()]
    def __call__(self, x): return self.blocks[1](self.blocks[0](3 * x))
def build():
    weights = {name: mx.array(each.numpy()) for name, each in original.build()[0].state_dict().items()}
    weights = {name: each.transpose(0, 2, 3, 1) if each.ndim == 4 else each for name, each in weights.items()}
    model = Net().load_weights([(name.replace("blocks", "blocks"), each) for name, each in weights.items()])
    return model, (mx.random.normal((1, 6, 6, 8)),)
"""
MISTAKES = {
    "none": ("", "", None),
    "epsilon": ("eps=1e-6", "eps=1e-5", "0.norm (GroupNorm)"),
    "activation": ("nn.SiLU()", "nn.GELU()", "0.act (GELU)"),
    "dilation": ("3, padding=1)\n", "3, padding=2, dilation=2)\n", "0.gate (Conv2d)"),
    "own code": ("mx.sigmoid", "mx.tanh", "0 (Unit)"),
}


@pytest.fixture
def port(write):
    pytest.importorskip("torch")
    write("original.py", ORIGINAL)
    return lambda source: write("port.py", source) + ":build"


@pytest.mark.parametrize("name", ["blocks", "units"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_port_is_held_to_its_original_by_module(port, name, mistake):
    right, wrong, named = MISTAKES[mistake]
    source = (
        PORT.replace(right, wrong).replace("self.blocks", f"self.{name}").replace(', "blocks"', f', "{name}"')
    )
    trial = trials(port(source), against="original.py:build")["forward"]
    assert trial.status == "ok" and "(torch, float32), with 11 calls" in trial.implementation
    if named:
        assert f"gives a bad output is {name}.{named}" in remarks(trial)[0]
    else:
        assert trial.relative_rmse < ROUNDING and not remarks(trial)


def test_either_side_may_be_torch_and_a_tolerance_fails_it(port):
    wrong = port(PORT.replace("nn.SiLU()", "nn.GELU()"))
    for model, other in ((wrong, "original.py:build"), ("original.py:build", wrong)):
        trial = trials(model, against=other, tolerance={"relative_rmse": 1e-4})["forward"]
        assert trial.status == "mismatch" and "blocks.0.act (GELU)" in trial.error


def test_what_cannot_be_compared_or_patched_is_said(port, write):
    trial = trials(port(PORT.replace("(3 * x))", "(3 * x))[:, :3]")), against="original.py:build")["forward"]
    assert trial.status == "mismatch" and "[[1, 8, 6, 6]], in place of [[1, 3, 6, 8]]" in trial.error
    with pytest.raises(InputError, match="only an MLX one can be patched"):
        trials("original.py:build", write("change.py", "def patch(model): pass"))


def test_a_layout_that_the_shapes_leave_open_is_found_from_the_outputs(port, write):
    write("original.py", ORIGINAL.replace("1, 8, 6, 6", "1, 8, 8, 8"))
    trial = trials(port(PORT.replace("1, 6, 6, 8", "1, 8, 8, 8")), against="original.py:build")["forward"]
    assert trial.relative_rmse < ROUNDING and not remarks(trial)


def test_an_original_in_training_mode_is_pointed_out(port, write):
    write("original.py", ORIGINAL.replace("Dropout(0.0)", "Dropout(0.5)"))
    trial = trials(port(PORT), against="original.py:build")["forward"]
    assert "blocks.0.drop (Dropout) is in training mode" in remarks(trial)[0]


APART = """
import mlx.core as mx, mlx.nn as nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.mlp = nn.Linear(8, 8), nn.Linear(8, 8), nn.Sequential(nn.ReLU(), nn.Linear(8, 8))
    def __call__(self, x): return x + self.mlp(self.a(x) * self.b(x))
class Fused(nn.Module):
    def __init__(self, block, gain):
        super().__init__()
        self.both, self.out, self.gain = nn.Linear(8, 16), block.mlp.layers[1], gain
        self.both.update({key: mx.concatenate([block.a[key], block.b[key]]) for key in ("weight", "bias")})
    def __call__(self, x):
        a, b = mx.split(self.both(x), 2, -1)
        return x + self.gain * self.out(nn.relu(a * b))
def original(): return nn.Sequential(Block(), Block()), (mx.random.normal((4, 8)),)
def port():
    model, inputs = original()
    units = [Fused(model.layers[0], 1), Fused(model.layers[1], 2)]
    return lambda x: units[1](units[0](x)), inputs
"""


def test_a_block_with_fused_projections_is_matched_by_what_it_holds(write):
    trial = trials(write("apart.py", APART) + ":port", against="apart.py:original")["forward"]
    assert "a bad output is units.1 (Fused), for layers.1, by" in remarks(trial)[0]


def test_a_block_whose_modules_one_side_never_calls_is_matched_by_its_size(write):
    source = APART.replace("self.both(x)", "x @ self.both.weight.T + self.both.bias")
    source = source.replace(
        "self.out(nn.relu(a * b))", "(nn.relu(a * b) @ self.out.weight.T + self.out.bias)"
    )
    trial = trials(write("apart.py", source) + ":port", against="apart.py:original")["forward"]
    assert "a bad output is units.1 (Fused), for layers.1, by" in remarks(trial)[0]


def test_layouts_follow_from_shapes():
    assert [each[:2] for each in layouts((2, 8, 4, 5), (2, 20, 8))] == [(1, 3)]
    assert not layouts((2, 6), (3, 4)) and not layouts((2, 6), (2, 5))


FORMS = """
import functools, mlx.core as mx, net
def keywords(rows=5):
    return net.Net(), {"shift": mx.random.normal((32,)), "x": mx.random.normal((rows, 32))}
def both():
    model, (x, shift) = net.build()
    return model, (x,), {"shift": shift}
def closure():
    model, (x, shift) = net.build()
    return lambda x: model(x, shift) - model(x, 0 * shift) / 2, (x,)
def bound():
    model, inputs = net.build()
    return functools.partial(lambda model, *inputs: model(*inputs), model), inputs
"""


@pytest.mark.parametrize("function", ["keywords", "keywords(rows=2)", "both", "closure", "bound"])
def test_each_form_of_a_model_can_be_patched(write, function):
    write("forms.py", FORMS)
    source = "import qsabench\ndef patch(model):\n    qsabench.replace_modules(model, 'blocks.1.mlp', {})"
    for change, status in (("lambda mlp: lambda x: mlp(x + 0)", "ok"), ("lambda _: abs", "mismatch")):
        trial = trials(f"forms.py:{function}", write("change.py", source.format(change)))["forward"]
        assert trial.status == status and (status == "ok" or "blocks.1.mlp" in trial.error), trial.error


def test_a_function_takes_literal_arguments(write):
    write("forms.py", FORMS)
    assert load("forms.py:keywords(3)").keywords["x"].shape == (3, 32)
    for written in ("(rows=len('a'))", "(1", "(1)(2)", "(**{})"):
        with pytest.raises(InputError, match="Write Python literals"):
            load(f"forms.py:keywords{written}")
    with pytest.raises(InputError, match="unexpected keyword argument 'depth'"):
        load("forms.py:keywords(depth='a:b')")


def test_the_ddpm_example_agrees_with_diffusers(write):
    pytest.importorskip("diffusers")
    hub = pytest.importorskip("huggingface_hub")
    if not isinstance(hub.try_to_load_from_cache("google/ddpm-cifar10-32", "config.json"), str):
        pytest.skip("google/ddpm-cifar10-32 has not been downloaded.")

    ours, theirs = (load(f"{ROOT}/examples/ddpm/{name}.py:build") for name in ("port", "original"))
    image = ours.inputs[0][:, :8, :8]
    ours, theirs = (
        replace(ours, inputs=(image, ours.inputs[1])),
        replace(theirs, inputs=(theirs.inputs[0][..., :8, :8], theirs.inputs[1])),
    )
    assert relative_error(in_the_place_of(ours, theirs)(*ours.inputs), ours.model(*ours.inputs)) < 1e-5
