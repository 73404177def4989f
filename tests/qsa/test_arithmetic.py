import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels import qsa
from qsabench.kernels.qsa import plain
from tests.qsa import by_hand
from tests.qsa.by_hand import normal, wide

ROTATION = qsa.Rotation(mx.array([1.0, 0.3, 0.01]), 1.125)


def test_norm_and_rotation_leave_the_later_entries_unscaled():
    x, weight = normal(0, 5, 2, 16), normal(1, 16)
    expected = [by_hand.norm_rotate(row, weight, ROTATION, 7 + s) for s, row in enumerate(wide(x))]
    np.testing.assert_allclose(wide(plain.norm_rotate(x, weight, ROTATION, 7)), expected, atol=1e-5)


def test_the_norm_rounds_twice_unless_its_weight_is_wider():
    x, weight = normal(0, 64, 16, dtype=mx.bfloat16), normal(1, 16, dtype=mx.bfloat16)
    promoted = plain.norm(x, weight.astype(mx.float32))
    assert promoted.dtype == mx.float32
    assert mx.array_equal(plain.norm(x, weight), plain.norm(x, mx.ones_like(weight)) * weight)
    assert not mx.array_equal(plain.norm(x, weight), promoted.astype(mx.bfloat16))


def test_a_block_is_rotated_at_its_first_token():
    raw, weight = normal(0, 6, 16), normal(1, 16)
    means = wide(raw).reshape(2, 3, 16).mean(axis=1)
    expected = [by_hand.norm_rotate(mean, weight, ROTATION, 3 * (5 + j)) for j, mean in enumerate(means)]
    np.testing.assert_allclose(wide(plain.pool(raw, weight, ROTATION, 3, 5)), expected, atol=1e-5)


@pytest.mark.parametrize(("sign", "kept"), [(-1, [0, 1]), (1, [3, 4])])
def test_low_ids_win_a_tie_at_zero_and_high_ids_any_other(sign, kept):
    scores = plain.scores(sign * mx.ones((1, 4, 16)), mx.ones((5, 16)), 19, 4)
    assert plain.top_blocks(scores, 2, 19, 4)[0].tolist() == [kept]


def test_fillers_come_last_and_hold_zero():
    ids, valid = plain.top_blocks(plain.scores(normal(0, 6, 4, 16), normal(1, 3, 16), 0, 2), 9, 0, 2)
    assert ids.dtype == mx.int32
    assert valid.sum(axis=1).tolist() == [0, 1, 1, 2, 2, 3]
    assert ids[3].tolist() == [0, 1, 0]


def test_tf32_truncates(exact_float32):
    x = mx.full((1, 1, 1), 1 + 2**-10 + 2**-11 + 2**-12)
    assert plain.scores(x, mx.ones((1, 1)), 0, 1, tf32=True).item() == 1 + 2**-10
    assert plain.scores(x, mx.ones((1, 1)), 0, 1).item() == x.item()


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("rows", [1, 8, 40])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_weights_mean_what_mlx_means(exact_float32, bits, rows, stock):
    parts, x = mx.quantize(normal(0, 10, 128), bits=bits), normal(1, 1, rows, 128)
    expected = wide(x) @ wide(mx.dequantize(*parts, bits=bits)).T
    np.testing.assert_allclose(wide(qsa.Quantized(*parts, bits, stock=stock)(x)), expected, atol=1e-4)


def test_quantised_weights_of_other_bits_are_refused():
    with pytest.raises(ValueError, match="no 4-bit weights"):
        qsa.Quantized(*mx.quantize(normal(0, 10, 128), bits=8), bits=4)
