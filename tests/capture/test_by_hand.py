"""`record` on blocks whose norm, RoPE and fused projection are written by hand."""

from dataclasses import replace
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest

from qsabench import InputError, load_capture, measure, record, save_capture
from qsabench.capture.preparation import OPERANDS, attend, prepare
from qsabench.case.case import resolve
from qsabench.suites.attention import attention, attention_prepare
from qsabench.suites.projection import projection
from tests.capture import blocks
from tests.capture.blocks import Block

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HALF = (blocks.halves, blocks.rotate_half, blocks.in_place)
INTERLEAVED = (blocks.neighbours, blocks.repeated_neighbours, blocks.matrices, blocks.axis_by_axis)


@pytest.fixture
def saved(tmp_path):
    def through_a_file(block):
        save_capture(tmp_path / "c", record(block, *block.inputs()))
        return load_capture(tmp_path / "c")

    return through_a_file


def control(capture, preparation=None):
    preparation = preparation or capture.preparation()
    q, k, v = (prepare(name, capture[name], preparation) for name in OPERANDS)
    return attend(q, k, v, capture.scale, capture.recipe.causal)


def assert_replays(capture, block, share=None):
    # On a GPU, other strides can select another attention kernel.
    share = share or (0 if mx.default_device() == mx.cpu else 2**-6)
    found = control(capture)
    assert found.dtype == block._attended.dtype
    assert mx.abs(found - block._attended).max() <= share * mx.abs(block._attended).max()


@pytest.mark.parametrize("rotated", [12, 30])
@pytest.mark.parametrize("precision", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("turn", HALF + INTERLEAVED, ids=range(7))
def test_each_way_to_write_rope(saved, turn, precision, rotated):
    block = Block(turn, rotated, precision)
    capture = saved(block)
    assert_replays(capture, block)
    assert capture.recipe.model_dump(include={"rope_width", "rope_pairing", "rope_precision", "remarks"}) == {
        "rope_width": rotated,
        "rope_pairing": "half" if turn in HALF else "interleaved",
        "rope_precision": "float32" if precision == mx.float32 else "operands",
        "remarks": None,
    }
    assert mx.array_equal(capture["rope_cos"], block.cos)
    assert mx.array_equal(capture["rope_sin"], block.sin)


@pytest.mark.parametrize(
    "form",
    [
        {"tables": "attributes", "batch": True},
        {"tables": "inside", "heads_first": True},
        {"batch": True, "heads_first": True, "heads": (12, 2)},
        {"heads": (4, 2), "repeat": True},
        {"heads": (4, 1), "norm": "no weight"},
        {"heads": (1, 1), "norm": "no weight"},
        {"dtype": mx.float32},
        {"dtype": mx.float16},
        {"dtype": mx.float16, "precision": mx.float32},
        {"turn": None},
    ],
    ids=str,
)
def test_each_arrangement(saved, form):
    block = Block(**form)
    capture = saved(block)
    assert_replays(capture, block)
    assert (capture.shape("q")[1], capture.shape("k")[1]) == block.heads
    assert ("q_norm" in capture, "rope_cos" in capture) == (True, block.turn is not None)


@pytest.mark.parametrize("norm", [name for name in blocks.NORMS if name != "layer"])
def test_each_way_to_write_the_norm(saved, norm):
    block, rounds_otherwise = Block(norm=norm), norm in ("by hand in bfloat16", "in float32")
    capture = saved(block)
    # A GPU's norm is one kernel, which adds up and rounds in its own way.
    on_cpu = mx.default_device() == mx.cpu
    assert_replays(capture, block, None if on_cpu and not rounds_otherwise else 2**-5)
    assert ("q_norm" in capture) == ("k_norm" in capture) == (norm != "none")
    assert norm == "none" or capture.recipe.norm_eps == blocks.EPS
    assert not on_cpu or ("rounds differently" in str(capture.usage.notes)) == rounds_otherwise


@pytest.mark.parametrize("turn", [blocks.as_complex, blocks.hidden_tables, mx.vmap(blocks.neighbours)])
def test_rope_in_other_arithmetic_is_recovered_up_to_rounding(saved, turn):
    block = Block(turn, precision=mx.float32)
    capture = saved(block)
    assert_replays(capture, block, 2**-5)
    assert capture.recipe.rope_width == 24
    assert ("fitted" in str(capture.usage.notes)) == (turn is not blocks.as_complex)
    assert mx.abs(capture["rope_sin"] - block.sin).max() < 2**-6


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("heads", [(4, 4), (4, 2)], ids=str)
@pytest.mark.parametrize("layout", ["thirds", "interleaved", "apart"])
def test_the_projection_is_found_by_what_it_feeds(saved, layout, heads, bias):
    block = Block(layout=layout, heads=heads, bias=bias)
    capture = saved(block)
    assert_replays(capture, block)
    assert capture.recipe.qkv_layout == layout.replace("apart", "thirds")
    assert layout == "apart" or mx.array_equal(capture["qkv.weight"], block.mix.weight)
    for name, layer in {"out": block.back, "fc1": block.up, "fc2": block.down, "gate": block.gate}.items():
        assert mx.array_equal(capture[f"{name}.weight"], layer.weight)
    assert ("biases of qkv, out" in str(capture.usage.notes)) == bias
    if not bias:
        case = projection(capture, "cpu")
        inputs = case.make_inputs()
        for name, found in zip(OPERANDS, resolve(case.control, inputs).fn(*inputs), strict=True):
            assert mx.allclose(found, capture[name].flatten(1), rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize(
    ("form", "words", "kept"),
    [
        ({"norm": "layer"}, "LayerNorm", {"rope_cos"}),
        ({"norm": "layer", "turn": None}, "as the attention received them", set()),
        ({"turn": partial(blocks.axis_by_axis, turn=blocks.halves)}, "as the attention received them", set()),
        ({"turn": lambda x, cos, sin: mx.tanh(x)}, "as the attention received them", set()),
        ({"precision": mx.float32, "cast": False}, "attends in float32", {"q_norm", "rope_cos"}),
    ],
)
def test_what_cannot_be_described_is_said_and_stored(saved, form, words, kept):
    block = Block(**form)
    with pytest.warns(UserWarning, match=words):
        capture = saved(block)
    assert_replays(capture, block, 2**-5)
    assert {"q_norm", "rope_cos"} & set(capture) == kept
    assert words in capture.usage.warnings["partial_capture"].message
    assert "qkv.weight" in capture


def test_one_token_that_is_treated_differently_is_noticed(saved):
    def turn(x, cos, sin):
        turned = blocks.halves(x, cos, sin)
        turned[10, 0] *= 2
        return turned

    with pytest.warns(UserWarning, match="as the attention received them"):
        saved(Block(turn))


def test_a_changed_v_is_said(saved):
    class Changed(Block):
        def projected(self, x):
            q, k, v = super().projected(x)
            return q, k, nn.silu(v)

    with pytest.warns(UserWarning, match="v is saved as the attention received it"):
        capture = saved(Changed())
    assert {"q_norm", "rope_cos", "qkv.weight"} <= set(capture)


def test_a_result_repeats_the_gap(saved, cli):
    with pytest.warns(UserWarning, match="LayerNorm"):
        capture = saved(Block(norm="layer", bias=True))
    result = cli.json("run", "attention-layout", "--capture", capture.name, "--variant", "q", "--blocks", 1)
    assert "partial_capture" in [warning["code"] for warning in result["warnings"]]
    assert "biases" in str(result["inputs"]["notes"])


@pytest.mark.parametrize(("suite", "gain"), [(attention_prepare, 1), (attention, 1), (attention, 5)])
def test_float32_arithmetic_passes_against_a_control_that_turns_in_bfloat16(saved, suite, gain):
    block = Block()
    block.gains = [gain * each for each in block.gains]
    capture = saved(block)
    case, narrow = suite(capture, "cpu"), capture.preparation()
    wide = replace(narrow, rope=replace(narrow.rope, dtype=mx.float32))

    def run(turns, *operands):
        ready = [prepare(*each) for each in zip(OPERANDS, operands, turns, strict=True)]
        return attend(*ready, capture.scale, False) if suite is attention else tuple(ready)

    for fused in ([wide, wide, wide], [wide, narrow, narrow]):
        sides = partial(run, [narrow] * 3), partial(run, fused)
        # Only a sharp softmax needs more than the default tolerance.
        reference = case.reference if gain > 1 else None
        trial = measure(*sides, *case.make_inputs(), reference=reference, blocks=1, warmup=0)
        assert (trial.status, trial.max_abs > 0) == ("ok", True)


def test_every_watched_name_is_put_back():
    def watched():
        norms = blocks.NORMS["partial"].func, blocks.NORMS["enclosed"].__closure__[0].cell_contents
        return mx.array.__mul__, mx.multiply, blocks.rms_norm, blocks._Holder.function, *norms

    before = watched()
    record(block := Block(), *block.inputs())
    assert watched() == before


@pytest.mark.parametrize("theirs", ["mix", "Mix.input"])
def test_map_takes_a_layers_weight_with_its_input(tmp_path, theirs):
    weight = mx.arange(24.0).reshape(6, 4)
    save_capture(
        path := tmp_path / "c", {theirs: mx.ones((3, 4)), "mix.weight": weight, "qkv.weight": -weight}
    )
    assert mx.array_equal(load_capture(path, {"qkv": theirs}).weight("qkv"), weight)


def test_map_gives_random_weights_only_when_asked_or_when_none_fit(tmp_path):
    save_capture(
        path := tmp_path / "c", {"x": mx.ones((3, 4)), "y": mx.ones((3, 5)), "W_qkv": mx.ones((6, 4))}
    )
    with pytest.raises(InputError, match=r"--map qkv\.weight=W_qkv, or --map qkv\.weight=random"):
        load_capture(path, {"qkv": "x"})
    for names in ({"qkv": "x", "qkv.weight": "random"}, {"qkv": "y"}):
        capture = load_capture(path, names)
        capture.weight("qkv")
        assert "random weights" in capture.usage.notes[0]
