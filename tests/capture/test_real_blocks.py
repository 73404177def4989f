"""Blocks as real models have them: called often, in batches, quantised, and with two streams."""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
import pytest

from qsabench import InputError, record
from qsabench.models.block import record_inside
from qsabench.suites.mpp import mpp


def encoder():
    mx.random.seed(0)
    return nn.TransformerEncoder(1, 64, 2), mx.random.normal((2, 5, 64))


def test_a_later_call_and_one_row_can_be_chosen():
    model, x = encoder()
    block = model.layers[0]

    def run():
        model(model(x, None), None)

    capture = record_inside(model, block, run, call=1, row=1)
    assert "q" in capture and mx.allclose(capture["qkv"], block.ln1(model(x, None))[1], atol=1e-5)
    with pytest.raises(InputError, match=r"--call 2: layers\.0 has the calls 0 to 1"):
        record_inside(model, block, run, call=2)
    with pytest.raises(InputError, match="--row 2: the block's batch has the rows 0 to 1"):
        record_inside(model, block, run, row=2)


def test_a_row_that_depends_on_the_others_is_refused():
    model, x = nn.Sequential(nn.BatchNorm(64), nn.Linear(64, 4)), encoder()[1]
    with pytest.raises(InputError, match="other outputs for that row alone"):
        record_inside(model, model, partial(model, x), row=0)


def test_quantisation_is_kept_or_said_to_be_lost():
    model, x = encoder()
    nn.quantize(model, 32, 8, class_predicate=lambda path, _: "_proj" in path)
    with pytest.warns(UserWarning, match="quantised in several ways"):
        assert record(model.layers[0], x[:1], None).recipe.weight_bits is None
    nn.quantize(model, 32, 8)
    recipe = record(model.layers[0], x[:1], None).recipe
    assert (recipe.weight_bits, recipe.weight_group_size, recipe.gaps) == (8, 32, None)
    capture = record(model.layers[0], x[:1], None)
    case = mpp(capture, "cpu", "fc2")
    weight = case.make_inputs()[1]
    assert (case.control.implementation, weight.bits, weight.group_size) == ("mx.quantized_matmul", 8, 32)
    assert mx.allclose(weight.decode(), capture.weight("fc2"), atol=1e-3)
    assert mpp(capture.changed(weight_bits=0), "cpu", "fc2").control.implementation == "mx.matmul"


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.joined, self.back = nn.Linear(32, 96), nn.Linear(32, 32)
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def finish(self, attended):
        return self.down(nn.gelu(self.up(self.back(attended))))


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.streams = [Stream(), Stream()]

    def __call__(self, *inputs):
        both = mx.concatenate([each.joined(x) for each, x in zip(self.streams, inputs, strict=True)], axis=1)
        q, k, v = (each.reshape(1, -1, 2, 16).swapaxes(1, 2) for each in mx.split(both, 3, axis=-1))
        y = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25).swapaxes(1, 2).flatten(2)
        parts = mx.split(y, [inputs[0].shape[1]], axis=1)
        return [each.finish(part) for each, part in zip(self.streams, parts, strict=True)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("lengths", [(12, 4), (4, 12)])
def test_the_long_stream_gets_the_standard_names(lengths):
    capture = record(TwoStreams(), *(mx.random.normal((1, length, 32)) for length in lengths))
    assert [capture.shape(name)[0] for name in ("qkv", "out", "fc1", "fc2", "q")] == [12, 12, 12, 12, 16]
    assert capture.shape(f"streams.{lengths.index(4)}.up") == (4, 32)


def test_scores_in_the_mask_are_not_called_a_window():
    model, x = encoder()
    with pytest.warns(UserWarning, match="adds scores of its own"):
        record(model.layers[0], x[:1], mx.random.normal((5, 5)))
