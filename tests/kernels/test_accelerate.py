"""`accelerate`, its account, and the tables that say which form a layer takes."""

import copy
import json
import shlex

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten

import qsabench
from qsabench import kernels
from qsabench.kernels import dispatch, modules
from qsabench.kernels.matmul import linear, routes
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Epilogue
from qsabench.kernels.probe import noise
from tests.kernels.test_linear import register_counting
from tests.models.tiny import tiny_model
from tests.models.trials import trials

pytestmark = pytest.mark.usefixtures("unfused")


class Doubled(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        mx.random.seed(0)
        self.first = nn.Linear(24, 64)
        self.middle = [nn.QuantizedLinear(64, 64, bits=8), nn.Linear(64, 64, bias=False)]
        self.other = nn.QuantizedLinear(64, 64, group_size=32, bits=4, mode="mxfp4")
        self.last = Doubled(64, 8)

    def __call__(self, x):
        x = self.middle[0](self.first(x))
        return self.last(self.other(self.middle[1](x.astype(self.middle[1].weight.dtype))))


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    """The user's table, which no choice from another test has seen."""
    monkeypatch.setenv("QSABENCH_LAYERS", str(tmp_path / "my layers.json"))
    with mx.stream(mx.cpu):
        forget()
        yield routes.own_table()
        forget()


def forget():
    modules._RUNS.clear()
    dispatch.forget_choices()


def tune(table, picks, kind="q8", outputs=64, depth=64):
    shapes = [{"weights": kind, "outputs": outputs, "depth": depth, "tokens": tokens} for tokens in picks]
    platform = qsabench.platform_name(mx.device_info()["device_name"])
    qsabench.write_table(table, platform, list(zip(shapes, picks.values(), strict=True)))


@pytest.mark.parametrize(
    "config",
    [
        {"variant": "Stock"},
        {"variant": None},
        {"variant": "tiled", "tile": ["16", 32, 64], "simdgroups": 1, "walk": 0},
    ],
)
def test_an_entry_that_was_edited_into_no_form_is_named(table, config):
    tune(table, {8: config})
    with pytest.raises(qsabench.InputError, match="tokens_8 is not a form of a linear layer"):
        routes.tuned(routes.Epilogue.NONE, "q8", 64, 64, 8)


def test_without_a_table_a_model_keeps_its_bits_and_parameters():
    net, x = Net(), noise((2, 40, 24), mx.float32, seed=0)
    before, parameters = net(x), tree_flatten(net.parameters())
    account = kernels.accelerate(net)
    assert mx.array_equal(net(x), before)
    assert [(name, id(each)) for name, each in tree_flatten(net.parameters())] == [
        (name, id(each)) for name, each in parameters
    ]
    assert isinstance(net.first, nn.Linear) and isinstance(net.middle[0], nn.QuantizedLinear)
    assert sorted(use.path for use in account.layers) == ["first", "middle.0", "middle.1"]
    assert "has its own code" in account.left["last"] and "mxfp4" in account.left["other"]
    assert "first: dense:64x24\n  plain MLX (" in str(account) and account.tune_command in str(account)


def test_the_accounts_command_writes_the_table_that_the_layers_then_read(cli, table):
    layer = nn.QuantizedLinear(64, 32, bits=4)
    command = shlex.split(kernels.accelerate(layer).tune_command)
    quick = ["--set", "backend=cpu", "--set", "tokens=64", "--budget", "0.05"]
    assert cli(*command[1:], *quick, env={"MLX_DISABLE_COMPILE": "1"}).returncode == 0
    ((key, config),) = next(iter(json.loads(table.read_text()).values())).items()
    assert key == "weights=q4_outputs_32_depth_64_tokens_64"
    assert routes.tuned(Epilogue.NONE, "q4", 32, 64, 64) == routes.Route(config["variant"])
    assert kernels.accelerate(layer).tune_command is None


def test_a_layer_takes_the_form_that_was_tuned_for_its_rows(table, monkeypatch):
    tune(table, {1: {"variant": "stock"}, 32: {"variant": "dequantize"}})
    layer, x = nn.QuantizedLinear(64, 64, bits=8), noise((40, 64), mx.float32, seed=0)
    before, account = layer(x), kernels.accelerate(layer)
    assert "from 32 rows: plain MLX, dequantising first" in str(account)
    monkeypatch.setattr(mx, "quantized_matmul", lambda *_, **__: pytest.fail("it was not dequantised"))
    assert mx.allclose(layer(x), before, atol=1e-5)
    with pytest.raises(pytest.fail.Exception):
        layer(x[:1])


@pytest.mark.parametrize("bits", [None, 4])
@pytest.mark.parametrize("has_bias", [False, True])
def test_layers_of_one_shape_share_a_kernel_and_keep_their_own_weights(bits, has_bias, monkeypatch):
    monkeypatch.setattr(linear.LAYERS[Epilogue.NONE], "kernels", ())
    register_counting(Epilogue.NONE, bound := [])
    stock = nn.Sequential(*(nn.Linear(64, 64, bias=has_bias) for _ in range(3)))
    if bits:
        nn.quantize(stock, 32, bits)
    net, x = copy.deepcopy(stock), noise((2, 3, 64), mx.float32, seed=0)
    kernels.accelerate(net)
    assert mx.allclose(net(x), stock(x), atol=1e-5) and len(bound) == 1
    found, wanted = (mx.grad(lambda x, each=each: each(x).sum())(x) for each in (net, stock))
    assert mx.allclose(found, wanted, atol=1e-5)
    assert mx.allclose(mx.vmap(net)(x), stock(x), atol=1e-5)


def test_an_epilogue_takes_its_own_entry_or_else_the_bare_products(table):
    tile = {"tile": [64, 128, 256], "simdgroups": 8, "walk": 8}
    tune(table, {16: {"variant": "mpp", **tile}}, "dense")
    tune(table, {16: {"variant": "stock"}}, "dense+swiglu")
    assert routes.tuned(Epilogue.SWIGLU, "dense", 64, 64, 16) == routes.Route("stock")
    assert routes.tuned(Epilogue.RESIDUAL, "dense", 64, 64, 16).config == TileConfig((64, 128, 256), 8, 8)
    assert routes.tuned(Epilogue.NONE, "q4", 64, 64, 16) == routes.UNTUNED
    assert routes.tuned(Epilogue.NONE, "dense", 128, 64, 16) == routes.UNTUNED
    assert routes.tuned(Epilogue.NONE, "dense", 64, 64, 15) == routes.Route("stock")


def test_a_table_of_something_else_is_named(table):
    tune(table, {1: {"threads": 64}})
    with pytest.raises(qsabench.InputError, match=r"my layers\.json: weights=q8.* is not a form"):
        routes.tuned(Epilogue.NONE, "q8", 64, 64, 1)


def test_int8_changes_every_layer_that_it_can_and_stays_close():
    net, x = Net(), noise((40, 24), mx.float32, seed=0)
    before, account = net(x), kernels.accelerate(net, int8=True)
    assert [type(each) for each in net.middle] == 2 * [modules.Int8Linear]
    assert set(net.middle[0]) == {"codes", "scales", "bias"} and net.middle[1].weight.dtype == mx.float32
    assert "multiple of 16" in str(account) and "int8:64x64" in str(account)
    assert 1e-4 < mx.linalg.norm(net(x) - before) / mx.linalg.norm(before) < 0.03
    after = net(x)
    kernels.accelerate(net, int8=True)
    assert mx.array_equal(net(x), after)


@pytest.mark.parametrize("int8", [False, True])
def test_an_accelerated_model_still_trains_and_saves(int8, tmp_path):
    net, stock, x = Net(), Net(), noise((4, 24), mx.float32, seed=0)
    kernels.accelerate(net, int8=int8)
    found, wanted = (
        nn.value_and_grad(each, lambda n=each: n(x).sum())()[1]["first"]["weight"] for each in (net, stock)
    )
    assert mx.linalg.norm(found - wanted) <= 0.03 * int8 * mx.linalg.norm(wanted)
    net.save_weights(str(tmp_path / "net.safetensors"))
    kernels.accelerate(stock, int8=int8)
    assert mx.array_equal(stock.load_weights(str(tmp_path / "net.safetensors"))(x), net(x))


def test_an_int8_layer_can_be_copied_and_converted():
    layer, x = nn.Linear(64, 8), noise((4, 64), mx.bfloat16, seed=0)
    kernels.accelerate(layer, int8=True)
    twin = copy.deepcopy(layer)
    twin.set_dtype(mx.bfloat16)
    assert (layer(x).dtype, twin(x).dtype, twin.weight.dtype) == (mx.float32, mx.bfloat16, mx.bfloat16)
    assert mx.allclose(twin(x), layer(x), atol=0.05)


def test_other_things_are_refused():
    with pytest.raises(qsabench.InputError, match="module, not dict"):
        kernels.accelerate({})
    with pytest.raises(qsabench.InputError, match="Doubled has its own code"):
        kernels.weight_of(Doubled(8, 8))
    with pytest.raises(qsabench.InputError, match=r"not Linear\. For a layer, pass weight_of"):
        kernels.linear(mx.ones((2, 8)), nn.Linear(8, 8))


def test_every_export_can_be_called():
    assert all(callable(getattr(kernels, name)) for name in kernels.__all__)
    assert kernels.silu_mul_fp8(mx.zeros((2, 64), mx.bfloat16), 1.0).shape == (2, 32)


@pytest.mark.parametrize("patch", ["accelerate", "int8"])
def test_the_built_in_patches(patch, tmp_path):
    for trial in trials(tiny_model(tmp_path, "llama"), patch, {"kl": 0.01}, decode=0).values():
        assert (trial.status, trial.error) == ("ok", None)
        assert (trial.kl > 1e-7) == (patch == "int8")
