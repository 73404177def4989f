"""8-bit attention: its definition against float64, and its kernel against the definition."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import qsabench
from qsabench.base.errors import InputError
from qsabench.capture.preparation import OPERANDS, Preparation, Rope, attend
from qsabench.kernels import cuda_device, nvrtc
from qsabench.kernels.attention import cuda, plain
from qsabench.kernels.attention.fast import choose, int8_attention
from qsabench.kernels.prepare import launch
from qsabench.kernels.probe import noise

needs_hopper = pytest.mark.skipif(bool(cuda_device.hopper_unavailable()), reason="needs a Hopper GPU")


def floats(x):
    return np.array(x.astype(mx.float32)).astype(np.float64)


def error(found, expected):
    return np.linalg.norm(floats(found) - expected) / np.linalg.norm(expected)


def operands(queries, keys, heads=1, key_heads=1, width=128, dtype=mx.bfloat16, batch=()):
    sizes = [(queries, heads), (keys, key_heads), (keys, key_heads)]
    return [noise((*batch, *size, width), dtype, seed) for seed, size in enumerate(sizes)]


def preparation_for(q, tokens, rotated, interleaved=False):
    angles = 3 * noise((tokens, rotated // 2), mx.float32, 5)
    norms = {name: 1 + noise(q.shape[-1:], q.dtype, ord(name)) / 8 for name in "qk"}
    return Preparation(norms, rope=Rope(mx.cos(angles), mx.sin(angles), interleaved))


def exact(q, k, v, preparation=None, scale=None, causal=False):
    """Attention in float64 over one sequence's prepared operands."""
    prepared = launch.plain({"q": q, "k": k, "v": v}, preparation or Preparation()).values()
    q, k, v = (floats(x[0]).repeat(q.shape[1] // x.shape[1], axis=0) for x in prepared)
    scores = q @ k.swapaxes(1, 2) * (scale or q.shape[2] ** -0.5)
    if causal:
        scores[:, ~np.tri(*scores.shape[1:], k.shape[1] - q.shape[1], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return (weights / weights.sum(axis=-1, keepdims=True) @ v).swapaxes(0, 1)


# ---- the error, of the kernel where it runs and of the definition elsewhere ----


def test_the_error_on_real_activations():
    capture = qsabench.load_capture("sample")
    given = *(capture[name] for name in OPERANDS), capture.preparation()
    assert error(int8_attention(*given, causal=True), exact(*given, causal=True)) < 0.01


UNEVEN = 1 + 7 * (mx.arange(128) % 8 == 0)
# As in a language model, a few tokens with small values take most of the weight.
SINKS = (mx.arange(700) % 150 == 4)[:, None, None]
# What is done to normal values, and the relative RMSE that is allowed.
VALUES = {
    "normal": (lambda q, k, v: (q, k, v), 0.017),
    "keys with a shared offset": (lambda q, k, v: (q, k + 30 * k[0], v), 0.017),
    "values with a shared offset": (lambda q, k, v: (q, k, v + 30), 0.003),
    "queries with a shared offset": (lambda q, k, v: (q + 3 * q[0], k, v), 0.02),
    "an outlying channel in the keys": (
        lambda q, k, v: (q / 4, k * (1 + 39 * (mx.arange(128) == 7)), v),
        0.02,
    ),
    "channels that are large in the keys and small in the queries": (
        lambda q, k, v: (q / UNEVEN, k * UNEVEN, v),
        0.02,
    ),
    "sinks": (lambda q, k, v: (q + 0.5, k * ~SINKS + 1.1 * SINKS, v * (1 - 0.95 * SINKS)), 0.03),
    "mostly zero values": (lambda q, k, v: (q, k, v * (mx.abs(v) > 2.5)), 0.017),
    "peaked scores": (lambda q, k, v: (4 * q, k, v), 0.03),
    "scores that keep rising": (
        lambda q, k, v: (q + 1, k + mx.arange(len(k))[:, None, None] // 128 * 0.7, v),
        0.1,
    ),
    "tiny values": (lambda q, k, v: (q * 1e-12, k * 1e12, v * 1e-20), 0.017),
    "huge values": (lambda q, k, v: (q * 1e12, k * 1e-12, v * 1e30), 0.017),
    "queries of zeros": (lambda q, k, v: (0 * q, k, v), 0.012),
}


@pytest.mark.parametrize("kind", VALUES)
def test_the_error(kind):
    change, limit = VALUES[kind]
    given = [x.astype(mx.bfloat16) for x in change(*operands(48, 700))]
    assert error(int8_attention(*given), exact(*given)) < limit


def test_one_huge_query_does_not_spoil_the_others():
    q, k, v = operands(32, 200)
    q[7] *= 1e4
    assert error(int8_attention(q, k, v)[8:], exact(q[8:], k, v)) < 0.017


def test_sums_keep_their_precision_over_40000_keys():
    given = operands(4, 40_000, width=64)
    assert error(int8_attention(*given), exact(*given)) < 0.02


def test_a_tile_of_small_weights_counts_beside_a_far_higher_score():
    """Each of the other keys has a thousandth of the first one's weight, which is under one 255th."""
    q, k, v = mx.ones((1, 1, 64)), mx.zeros((2048, 1, 64)), mx.ones((2048, 1, 64))
    k[0], v[0] = np.log(1000) / 8, 0
    given = [x.astype(mx.bfloat16) for x in (q, k, v)]
    assert error(int8_attention(*given), exact(*given)) < 0.03


def test_huge_scores_give_one_of_the_values():
    q, k, v = operands(8, 300)
    found = floats(int8_attention(q * 1e6, k * 1e6, v))
    assert (np.abs(found - floats(v).swapaxes(0, 1)).max(axis=2).min(axis=1) < 0.03).all()


@pytest.mark.parametrize("value", [0.0, -3.0, 1e20])
def test_constant_values_come_back(value):
    q, k, v = operands(3, 130)
    v = mx.full(v.shape, value, v.dtype)
    assert mx.array_equal(int8_attention(q, k, v), v[:3])


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", range(3), ids=OPERANDS)
def test_a_value_that_has_no_code_shows_in_its_own_head(place, value):
    given = operands(5, 150, heads=2, key_heads=2)
    given[place][3, 1, 9] = value
    found = floats(int8_attention(*given))
    assert np.isfinite(found[:, 0]).all() and not np.isfinite(found[3, 1, 9])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_without_a_mask_it_stays_in_its_query_or_its_four_channels(value):
    q, k, v = operands(32, 150)
    expected = exact(q, k, v)
    q[3, 0, 40] = v[70, 0, 9] = value
    found = int8_attention(q, k, v)
    spoilt = (np.arange(32) == 3)[:, None, None] | (np.arange(128) // 4 == 2)
    assert np.array_equal(~np.isfinite(floats(found)), spoilt)
    assert error(mx.where(mx.array(spoilt), 0, found), expected * ~spoilt) < 0.017


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("place", [1, 2], ids=OPERANDS[1:])
def test_under_the_causal_mask_it_reaches_back_only_to_the_start_of_its_32_keys(place, value):
    given = operands(192, 192)
    expected = exact(*given, causal=True)
    # This token is one of the sample.
    given[place][165, 0, 9] = value
    found = int8_attention(*given, causal=True)
    assert error(found[:160], expected[:160]) < 0.017
    assert not np.isfinite(floats(found[165:, 0, 9])).any()


# ---- the call ----


@pytest.mark.parametrize("width", [128, 64, 24, 5])
def test_a_batch_of_grouped_causal_heads_with_more_keys_than_queries(width):
    q, k, v = operands(9, 140, heads=4, key_heads=2, width=width, batch=(2,))
    preparation = preparation_for(q, 150, width // 4 * 2)
    found = int8_attention(q, k, v, preparation, scale=0.1, causal=True)
    assert (found.shape, found.dtype) == (q.shape, q.dtype)
    expected = [exact(*each, preparation, 0.1, causal=True) for each in zip(q, k, v, strict=True)]
    assert error(found, np.stack(expected)) < 0.017


def test_the_definition_does_not_depend_on_its_chunks(monkeypatch):
    given = *operands(20, 150, heads=2, batch=(1,)), Preparation(), 0.1, True
    whole = plain.attention(*given)
    monkeypatch.setattr(plain, "_CHUNK_SCORES", 7 * 2 * 150)
    assert error(plain.attention(*given), floats(whole)) < 1e-3


def test_mlx_s_transforms_pass_through(monkeypatch):
    monkeypatch.setattr(plain, "_CHUNK_SCORES", 4 * 40)
    given = operands(6, 40, width=64)

    def stock(*given):
        return attend(*(x[None].swapaxes(1, 2).astype(mx.float32) for x in given), 1 / 8, False)

    def gradients(function):
        return mx.grad(lambda *given: function(*given).square().sum(), argnums=(0, 1, 2))(*given)

    for found, expected in zip(gradients(int8_attention), gradients(stock), strict=True):
        assert error(found, floats(expected)) < 0.03
    alone = floats(int8_attention(*given))
    assert error(mx.vmap(int8_attention)(*(x[None] for x in given))[0], alone) < 3e-3


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        ([(4, 8), (4, 8), (4, 8)], {}, "should be \\[tokens, heads, width\\]"),
        ([(2, 4, 1, 8), (1, 4, 1, 8), (1, 4, 1, 8)], {}, "or batches of that"),
        ([(4, 1, 8), (0, 1, 8), (0, 1, 8)], {}, "not empty"),
        ([(4, 3, 8), (4, 2, 8), (4, 2, 8)], {}, "divides q's"),
        ([(4, 1, 8), (4, 1, 8), (5, 1, 8)], {}, "v's tokens"),
        ([(5, 1, 8), (4, 1, 8), (4, 1, 8)], {"causal": True}, "as many keys as queries"),
        (3 * [(4, 1, 8)], {"scale": np.nan}, "finite"),
        (3 * [(4, 1, 8)], {"preparation": Preparation(rope=Rope(*2 * [mx.ones((1, 4))]))}, "a row for each"),
    ],
)
def test_operands_that_do_not_fit_are_refused(shapes, options, words):
    with pytest.raises(InputError, match=words):
        int8_attention(*map(mx.zeros, shapes), **options)


@pytest.mark.parametrize(
    ("options", "scale", "words"),
    [({"dtype": mx.float32}, 0.1, "bfloat16"), ({"width": 96}, 0.1, "128 wide"), ({}, -0.1, "positive")],
)
def test_the_definition_stands_in_and_says_why(options, scale, words):
    given = operands(3, 40, **options)
    assert words in cuda.unsupported(*(x[None] for x in given), Preparation(), scale, False)
    choice = choose(*given, scale=scale)
    assert choice.implementation == "plain MLX" and choice.reason
    assert error(int8_attention(*given, scale=scale), exact(*given, scale=scale)) < 0.02


# ---- the kernel ----


@pytest.mark.skipif(nvrtc.missing() is not None, reason="needs NVRTC, the GPU compiler")
def test_nvrtc_compiles_the_kernel():
    """It refuses some code that nvcc takes."""
    q = mx.zeros((1, 4, 2, 64), mx.float16)
    assert cuda._bind_attend(q, q, causal=True).keywords["compiled_source"].startswith(b"\x7fELF")


def assert_follows_definition(q, k, v, preparation, causal, call=int8_attention):
    assert choose(q, k, v, preparation, causal=causal).implementation == "CUDA kernel"
    found = floats(call(q, k, v, preparation, causal=causal))
    with mx.stream(mx.cpu):
        expected = floats(plain.attention(q, k, v, preparation, q.shape[3] ** -0.5, causal))
    # The two differ where a last bit tips a rounding, by about a tenth of the error that they share.
    # Rounding both outputs to bfloat16 magnifies that.
    limit = 2.5e-3 if q.dtype == mx.bfloat16 else 1.5e-3
    assert np.linalg.norm(found - expected) < limit * np.linalg.norm(expected)
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()


@needs_hopper
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("width", "dtype", "rotated"), [(128, mx.bfloat16, 96), (64, mx.float16, 20)], ids=str
)
def test_the_kernel_at_lengths_around_its_tiles(width, dtype, rotated, causal):
    for queries, keys in [(1, 1), (33, 127), (128, 128), (193, 193), (65, 257), (400, 770)]:
        q, k, v = operands(queries, keys, 3, 1, width, dtype, batch=(2,))
        assert_follows_definition(q, k, v, preparation_for(q, keys, rotated, width == 64), causal)


@needs_hopper
def test_the_kernel_with_more_queries_than_keys_under_compile():
    def compiled(q, k, v, preparation, causal):
        return mx.compile(partial(int8_attention, preparation=preparation, causal=causal))(q, k, v)

    assert_follows_definition(*operands(400, 77, 2, 2, batch=(1,)), Preparation(), False, compiled)


VIEWS = {
    "slices of a fused projection": lambda x: mx.concatenate([x, x], axis=2)[:, :, x.shape[2] :],
    "heads outermost": lambda x: mx.contiguous(x.swapaxes(1, 2)).swapaxes(1, 2),
    "every other channel": lambda x: mx.repeat(x, 2, axis=3)[..., ::2],
    "unaligned": lambda x: mx.concatenate([x.flatten()[:1], x.flatten()])[1:].reshape(x.shape),
    "reversed": lambda x: mx.contiguous(x[:, ::-1])[:, ::-1],
}


@needs_hopper
@pytest.mark.parametrize("view", VIEWS)
def test_the_kernel_reads_any_strides(view):
    given = operands(200, 200, 3, 1, batch=(2,))
    preparation = preparation_for(given[0], 200, 96)
    found = int8_attention(*map(VIEWS[view], given), preparation)
    assert error(found, floats(int8_attention(*given, preparation))) < 1e-3


@needs_hopper
@pytest.mark.parametrize(("causal", "keys"), [(True, 2000), (False, 1100), (False, 512)])
def test_the_kernel_gives_the_same_bits_with_many_jobs_in_flight(causal, keys):
    """Without the mask, each block of the kernel takes several jobs."""
    given = operands(keys, keys, 56, 56, batch=(2,))
    first, *others = (int8_attention(*given, causal=causal) for _ in range(5))
    assert all(mx.array_equal(first, other) for other in others)
    for sequence, head in [(0, 0), (0, 50), (1, 55)]:
        alone = [x[sequence, :, head : head + 1] for x in given]
        assert error(first[sequence, :, head : head + 1], exact(*alone, causal=causal)) < 0.017
