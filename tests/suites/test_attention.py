"""The three attention suites against attention written out in float64 NumPy."""

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.case.case import resolve
from qsabench.kernels.attention.fast import INT8_ATTENTION
from qsabench.kernels.dispatch import Kernel
from qsabench.machine.backend import active_backend
from qsabench.suites.attention import attention, attention_layout, attention_prepare

VARIANTS = ["q", "k", "v", "kv", "qk", "qkv"]
TOKENS, HEADS, WIDTH = 11, 4, 16
LIMITS = {"float32": 2e-3, "float16": 4e-3, "bfloat16": 3e-2}  # A GPU may run float32 as TF32.
# Key heads, RoPE's width, how its tables are stored (None: not at all), and the settings.
BLOCKS = {
    "bare": (4, 0, None, {}),
    "grouped, causal": (2, 16, None, {"causal": True, "rope_base": 100, "dtype": "bfloat16"}),
    "partial, offset": (1, 8, None, {"rope_base": 100, "rope_width": 8, "rope_offset": 5, "scale": 0.1}),
    "tables": (2, 12, "once", {"norm_form": "offset", "norm_eps": 0.5, "dtype": "float16"}),
    "tables as transformers has them": (4, 16, "twice", {}),
    "interleaved tables": (2, 8, "twice", {"rope_pairing": "interleaved"}),
}


def block(path, kind):
    """A capture, and its prepared operands and attention output as [heads, tokens, width]."""
    kv_heads, turned, tables, settings = BLOCKS[kind]
    rng = np.random.default_rng(0)
    heads = {"q": HEADS, "k": kv_heads, "v": kv_heads}
    tensors = {name: rng.integers(-64, 64, (TOKENS, count, WIDTH)) / 32 for name, count in heads.items()}
    ready = {name: x.swapaxes(0, 1).copy() for name, x in tensors.items()}
    interleaved = "rope_pairing" in settings
    if turned:
        positions = np.arange(TOKENS)[:, None] + settings.get("rope_offset", 0)
        angles = positions * 100 ** -(np.arange(0, turned, 2) / turned)
        first = np.arange(0, turned, 2) if interleaved else np.arange(turned // 2)
        second = first + (1 if interleaved else turned // 2)
        for name in "qk":
            tensors[f"{name}_norm"] = weight = rng.integers(8, 32, WIDTH) / 32
            x = ready[name]
            x /= np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + settings.get("norm_eps", 1e-5))
            x *= weight + ("norm_form" in settings)
            pairs = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
            x[..., first], x[..., second] = pairs.real, pairs.imag
        if tables == "twice":
            angles = (angles.repeat(2, axis=1) if interleaved else np.tile(angles, 2))[None]
        if tables:
            tensors |= {"rope_cos": np.cos(angles), "rope_sin": np.sin(angles)}
    q, k, v = (x.repeat(HEADS // len(x), axis=0) for x in ready.values())
    weights = np.exp(q @ k.swapaxes(1, 2) * settings.get("scale", WIDTH**-0.5))
    weights = np.tril(weights) if settings.get("causal") else weights
    np.savez(path, **tensors)
    output = weights / weights.sum(axis=-1, keepdims=True) @ v
    return qsabench.load_capture(path, **settings), list(ready.values()), output


@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize("suite", [attention, attention_prepare, attention_layout], ids=lambda s: s.name)
@pytest.mark.parametrize("kind", BLOCKS)
def test_the_control_and_every_variant_follow_the_definition(tmp_path, suite, kind):
    capture, prepared, output = block(tmp_path / "c.npz", kind)
    case = suite(capture, "cpu")
    inputs, dtype = case.make_inputs(), capture.dtype("q")
    assert list(case.candidates) == VARIANTS
    for entry in (case.control, *case.candidates.values()):
        side = resolve(entry, inputs)
        assert side.implementation
        found = side.fn(*inputs)
        pairs = zip(found, prepared, strict=True) if suite is attention_prepare else [(found, output)]
        for x, expected in pairs:
            assert (x.dtype, x.shape) == (getattr(mx, dtype), (1, *expected.shape))
            error = np.abs(np.array(x.astype(mx.float32)) - expected).max()
            assert error < LIMITS[dtype] * np.abs(expected).max()


@pytest.mark.skipif(mx.default_device() != mx.cpu, reason="reading a GPU array's strides would move it")
@pytest.mark.usefixtures("unfused")
def test_a_variant_lays_out_the_operands_that_it_names_and_no_others(tmp_path):
    case = attention_prepare(block(tmp_path / "c.npz", "bare")[0], "cpu")
    inputs = case.make_inputs()
    for names, entry in [("", case.control), *case.candidates.items()]:
        outputs = resolve(entry, inputs).fn(*inputs)
        assert [np.asarray(x).flags.c_contiguous for x in outputs] == [name in names for name in "qkv"]


def test_there_is_no_variant_int8_where_its_kernel_cannot_run(tmp_path):
    capture = block(tmp_path / "c.npz", "grouped, causal")[0]
    assert list(attention(capture, "cuda").candidates) == VARIANTS
    assert any(note.startswith("There is no variant int8 here: the") for note in capture.usage.notes)


def test_the_variant_int8_states_its_tolerance_and_keeps_it(tmp_path, monkeypatch):
    def definition(*args):
        return INT8_ATTENTION.fallback(*args).function

    stand_in = Kernel(
        backend=active_backend(), label="stand-in", unsupported=lambda *_: None, bind=definition
    )
    monkeypatch.setattr(INT8_ATTENTION, "kernels", (stand_in,))
    capture, _, expected = block(tmp_path / "c.npz", "grouped, causal")
    case = attention(capture, "cuda")
    side = resolve(case.candidates["int8"], inputs := case.make_inputs())
    found = np.array(side.fn(*inputs).astype(mx.float32))
    assert (found.shape, side.tolerance.relative_rmse) == ((1, *expected.shape), 0.02)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_rates_count_the_work_that_must_be_done(tmp_path):
    capture = block(tmp_path / "c.npz", "grouped, causal")[0]
    assert attention(capture, "cpu").flops == 4 * (11 * 12 / 2) * HEADS * WIDTH
    moved = attention_prepare(capture, "cpu").bytes
    assert [moved(variant) / (2 * TOKENS * WIDTH * 2) for variant in ("q", "qkv")] == [4 + 2, 4 + 2 + 2]


@pytest.mark.parametrize("name", ["attention-prepare", "attention-layout"])
def test_the_scenarios_run_on_the_sample(cli, name):
    result = cli.json("run", name, "--capture", "sample", "--blocks", 1, "--warmup", 0)
    assert [(t["id"], t["status"]) for t in result["trials"]] == [(f"{name}/{v}", "ok") for v in VARIANTS]
    assert set(result["activation_ranges"]) == set("qkv")
    assert "Sized for" in result["inputs"]["notes"][0]


@pytest.mark.usefixtures("unfused")
def test_on_the_cpu_the_sample_keeps_the_bits_that_golden_records_hold():
    with mx.stream(mx.cpu):
        case = attention_prepare(qsabench.load_capture(), "cpu")
        inputs = case.make_inputs()
        control, kernel = (
            resolve(side, inputs).fn(*inputs) for side in (case.control, case.candidates["qkv"])
        )
        for ours, theirs in zip(kernel, control, strict=True):
            assert mx.array_equal(ours.view(mx.uint16), theirs.view(mx.uint16))
