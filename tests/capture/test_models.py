"""`qsabench capture` on language models. The model's own attention output is taken independently."""

import sys

import mlx.core as mx
import mlx.nn as nn
import pytest

from qsabench import InputError, load_capture
from qsabench.case.case import resolve
from qsabench.cli.capture import capture as command
from qsabench.models.load import DEFAULT_TEXT_FILE
from qsabench.suites.attention import attention
from qsabench.suites.projection import projection
from tests.models.tiny import KINDS, tiny_model

mlx_lm = pytest.importorskip("mlx_lm")

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT, IDS = "the ferry left late and the café left", [1, 2, 3, 4, 6, 1, 5, 3]


class Seen(Exception):
    pass


class Spy(nn.Module):
    def __call__(self, x):
        raise Seen(x)


def own_attention_output(model, layer, path, ids):
    """What the block hands to its output projection."""
    owner, name = path.split(".")
    model.layers[layer][owner][name] = Spy()
    with pytest.raises(Seen) as seen:
        model(mx.array([ids]))
    return seen.value.args[0][0]


def cached_weights(name):
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, "model.safetensors")
    return found if isinstance(found, str) else None


def control_output(suite, capture):
    case = suite(capture, "cpu")
    inputs = case.make_inputs()
    return resolve(case.control, inputs).fn(*inputs)


def assert_replays(capture, expected):
    found = control_output(attention, capture)[0].swapaxes(0, 1).flatten(1)
    # On a GPU, other strides can select another attention kernel.
    allowed = 0 if mx.default_device() == mx.cpu else 2**-6 * mx.abs(expected).max()
    assert mx.abs(found - expected).max() <= allowed
    assert mx.array_equal(capture["out"], expected)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("models"), "qwen3")


@pytest.mark.parametrize("kind", KINDS)
def test_the_control_gives_the_models_own_attention_output(tmp_path, kind):
    folder, (_, path, recipe) = tiny_model(tmp_path, kind), KINDS[kind]
    command(folder, tmp_path / "c", text=TEXT, layer=1)
    capture = load_capture(tmp_path / "c")
    assert_replays(capture, own_attention_output(mlx_lm.load(folder)[0], 1, path, IDS))
    expected = recipe | {"model": kind, "layer": 1, "causal": True}
    assert capture.recipe.model_dump(include=set(expected)) == expected
    assert ("q_norm" in capture) == ("k_norm" in capture) == (kind in ("qwen3", "gemma3_text"))
    if not kind.startswith("gpt"):  # These add a bias, which a capture does not hold.
        for name, found in zip("qkv", control_output(projection, capture), strict=True):
            assert mx.allclose(found, capture[name].flatten(1), rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("name", [GPT2, SMOL] if cached_weights(SMOL) else [GPT2])
def test_a_published_checkpoint(cli, name):
    """CI downloads GPT-2. Where SmolLM2 has been downloaded too, it also proves the origin of `sample`."""
    if not (weights := cached_weights(name)):
        pytest.skip(f"needs {name} in the Hugging Face cache; `qsabench capture {name}` downloads it")
    projection_path, heads = {GPT2: ("attn.c_proj", 12), SMOL: ("self_attn.o_proj", 9)}[name]
    cli("capture", name, "--tokens", 300, "--out", "c.safetensors", env={"HF_HUB_OFFLINE": "1"})
    model, tokenizer = mlx_lm.load(weights.removesuffix("model.safetensors"))
    ids = (tokenizer.encode(DEFAULT_TEXT_FILE.read_text(encoding="utf-8")) * 2)[:300]
    capture = load_capture(cli.folder / "c.safetensors")
    assert_replays(capture, own_attention_output(model, 0, projection_path, ids))

    sample = load_capture("sample")
    if sample.recipe.model == name:
        for key in ("q", "k", "v", "fc2"):
            error = mx.abs(sample[key] - capture[key][: sample.shape(key)[0]]).max()
            assert error <= 2**-5 * mx.abs(sample[key]).max()

    result = cli.json("run", "attention", "--capture", "c.safetensors", "--variant", "qkv", "--blocks", 1)
    assert [trial["status"] for trial in result["trials"]] == ["ok"]
    assert (result["inputs"]["origin"], result["inputs"]["model"]) == ("real", name)
    assert result["activation_ranges"]["q"]["shape"] == [300, heads, 64]


def test_a_text_file_from_powershell_gives_what_the_text_does(qwen, tmp_path):
    (tmp_path / "prompt").write_text(TEXT + "\r\n", encoding="utf-16")
    command(qwen, tmp_path / "a", text=TEXT)
    command(qwen, tmp_path / "b", text_file=tmp_path / "prompt")
    a, b = (load_capture(tmp_path / name) for name in "ab")
    assert a.shape("q") == (len(IDS), 4, 16)
    assert all(mx.array_equal(a[name], b[name]) for name in a)


def test_a_path_chooses_a_block_or_a_part_of_one(qwen, tmp_path):
    command(qwen, tmp_path / "a", text=TEXT, layer=1)
    command(qwen, tmp_path / "b", text=TEXT, block="layers.1.self_attn")
    whole, part = (load_capture(tmp_path / name) for name in "ab")
    assert set(whole) - set(part) == {"fc1", "fc1.weight", "fc2", "fc2.weight"}
    assert all(mx.array_equal(whole[name], part[name]) for name in part)


@pytest.mark.parametrize("tokens", [1, 4, 21])
def test_the_text_is_cut_or_repeated(qwen, tmp_path, capsys, tokens):
    command(qwen, tmp_path / "c", tokens, TEXT, weights=False)
    capture = load_capture(tmp_path / "c")
    assert_replays(
        capture, own_attention_output(mlx_lm.load(qwen)[0], 0, "self_attn.o_proj", (IDS * 3)[:tokens])
    )
    assert ("repeated" in capsys.readouterr().out) == (tokens > len(IDS))
    assert "qkv.weight" not in capture
    assert capture.usage.warnings == {}


@pytest.mark.parametrize(
    ("kind", "changes", "words", "has_q"),
    [
        ("gemma2", {}, "never calls mx.fast.scaled_dot_product_attention", False),
        ("gemma3_text", {"sliding_window": 4, "sliding_window_pattern": 2}, "sliding window", False),
        ("phi", {"partial_rotary_factor": 0.5}, "as the attention received them", True),
    ],
)
def test_what_a_capture_cannot_describe_is_said(tmp_path, capsys, kind, changes, words, has_q):
    command(tiny_model(tmp_path, kind, **changes), tmp_path / "c", text=TEXT)
    assert words in " ".join("".join(capsys.readouterr()).split())
    capture = load_capture(tmp_path / "c")
    assert ("q" in capture, "fc1" in capture) == (has_q, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"layer": 2}, "--layer 2: .* blocks 0 to 1"),
        ({"layer": -1}, "--layer -1"),
        ({"text": " \n"}, "--text holds no text"),
        ({"text": "a", "text_file": "b"}, "not both"),
        ({"model": "./absent"}, "absent: no such folder"),
    ],
)
def test_bad_options_write_nothing(qwen, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        command(**{"model": qwen, "out": tmp_path / "c"} | options)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_is_no_model_and_a_text_past_the_position_table(tmp_path):
    with pytest.raises(InputError, match=r"cannot load the model.*config\.json"):
        command(str(tmp_path), tmp_path / "c")
    with pytest.raises(InputError, match="at most 32 tokens"):
        command(tiny_model(tmp_path, "gpt2"), tmp_path / "c", 33)


def test_the_missing_extra_is_named(qwen, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx_lm.utils", None)
    with pytest.raises(InputError, match=r"pip install .*\[capture\]"):
        command(qwen, tmp_path / "c")
