"""`record` and `save_capture` from Python."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from qsabench import InputError, load_capture, record, save_capture
from qsabench.arrays import dtype_name
from tests.capture.files import tensors


def test_a_stock_encoder_layer():
    mx.random.seed(0)
    block, x = nn.TransformerEncoderLayer(32, 4, 48), mx.random.normal((1, 11, 32))
    capture = record(block, x, nn.MultiHeadAttention.create_additive_causal_mask(11))
    assert (capture.recipe.causal, capture.shape("q"), capture.shape("fc2")) == (True, (11, 4, 8), (11, 48))
    assert mx.array_equal(capture["qkv"], block.ln1(x)[0])
    assert mx.array_equal(capture["v"].flatten(1), block.attention.value_proj(capture["qkv"]))
    assert mx.array_equal(capture["fc1.weight"], block.linear1.weight)
    assert mx.array_equal(capture["qkv.weight"][32:64], block.attention.key_proj.weight)
    assert not record(block, x, None).recipe.causal


@pytest.mark.parametrize(
    ("batch", "mask", "words"),
    [(2, None, "one sequence"), (1, mx.eye(5, dtype=mx.bool_), "neither causal nor empty")],
)
def test_an_attention_that_cannot_be_replayed_is_left_out(batch, mask, words):
    with pytest.warns(UserWarning, match=words):
        capture = record(
            nn.TransformerEncoderLayer(8, 2), mx.sin(mx.arange(batch * 40)).reshape(-1, 5, 8), mask
        )
    assert "q" not in capture
    assert capture.shape("fc1") == (batch * 5, 8)


def test_a_compiled_quantised_mlp():
    block = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 32))
    weight = block.layers[0].weight
    nn.quantize(block, bits=8)
    capture = record(mx.compile(block), mx.ones((3, 64)))
    assert capture.keys() == ["fc1", "fc1.weight", "fc2", "fc2.weight"]
    assert mx.abs(capture["fc1.weight"] - weight).max() < 2e-3


def test_other_layers_keep_their_own_names():
    block = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 6), nn.Linear(6, 7))
    assert [name for name in record(block, mx.ones((2, 4))) if "weight" not in name] == [
        f"layers.{index}" for index in range(3)
    ]


def test_mlx_is_left_as_it_was_even_when_the_block_raises():
    before = mx.fast.rope, nn.Linear.__call__
    with pytest.raises(ValueError, match="addmm"):
        record(nn.Linear(4, 4), mx.ones((2, 3)))
    with pytest.raises(InputError, match="nothing to record"):
        record(nn.ReLU(), mx.ones(3))
    assert (mx.fast.rope, nn.Linear.__call__) == before


@pytest.mark.parametrize("library", ["mlx", "numpy", "torch"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_strided_arrays_of_each_library_are_saved(tmp_path, library, dtype):
    expected = tensors()["q"]
    x = np.ascontiguousarray(expected.swapaxes(0, 1))
    if library == "mlx":
        x = mx.array(x).astype(getattr(mx, dtype), stream=mx.cpu)
    elif library == "torch":
        torch = pytest.importorskip("torch")
        x = torch.tensor(x, dtype=getattr(torch, dtype), requires_grad=True)
    else:
        x = (x.view(np.uint32) >> 16).astype(np.uint16).view("V2") if dtype == "bfloat16" else x.astype(dtype)
    # A GPU has no float64, even for a view.
    with mx.stream(mx.cpu):
        views = {"Q": x.swapaxes(0, 1)[None], "k": x[None].swapaxes(1, 2)}
    save_capture(tmp_path / "c", views, layout="tokens")
    capture = load_capture(tmp_path / "c")
    assert capture["q"].tolist() == capture["k"].tolist() == expected.tolist()
    assert dtype_name(capture["q"]) == dtype.replace("64", "32")


def test_settings_and_other_tensors_are_kept_and_other_programs_can_read_them(tmp_path):
    settings = {"causal": True, "scale": 0.3, "rope_base": 5e5, "rope_pairing": "interleaved", "model": "135"}
    save_capture(path := tmp_path / "new" / "c.safetensors", {"ids": np.arange(5)}, **settings)
    capture = load_capture(path)
    assert capture.recipe.model_dump(exclude_defaults=True) == settings
    assert (capture["ids"].tolist(), capture.dtype("ids")) == ([0, 1, 2, 3, 4], "int64")
    assert pytest.importorskip("safetensors.numpy").load_file(path)["ids"].tolist() == [0, 1, 2, 3, 4]


def test_a_capture_can_be_cut_and_cast_over_its_own_file(tmp_path):
    save_capture(path := tmp_path / "c", tensors())
    save_capture(path, load_capture(path), tokens=5, dtype="float16")
    capture = load_capture(path)
    assert capture["q"].tolist() == tensors()["q"][:5].tolist()
    assert (capture.dtype("q"), capture.dtype("rope_cos")) == ("float16", "float32")


@pytest.mark.parametrize(
    ("arrays", "settings", "words"),
    [
        ({"q": [1.0]}, {}, "should be an array"),
        ({"x": np.array(["text"])}, {}, "'x' has the dtype"),
        ({0: np.ones(1)}, {}, "Use a string"),
        ({"q": np.ones(4)}, {}, "head width"),
        ({}, {"rope_bse": 1}, "Did you mean 'rope_base'"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tmp_path, arrays, settings, words):
    (path := tmp_path / "c").write_bytes(b"old")
    with pytest.raises(InputError, match=words):
        save_capture(path, arrays, **settings)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
