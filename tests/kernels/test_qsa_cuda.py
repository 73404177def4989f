"""The CUDA kernels of QSA against the plain operator and float64. Their limits are checked without a GPU."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels import dispatch, qsa
from qsabench.kernels.qsa import cuda, fast, plain
from qsabench.kernels.qsa.cuda import attention, limits, selection

RATIO = 4
DTYPES = [mx.bfloat16, mx.float16]
# Half the gap between 1 and the next number.
ROUNDING = {mx.bfloat16: 2.0**-8, mx.float16: 2.0**-11}
# The rows and kept blocks that, at 700 tokens, are taken one by one, together, and by a warp each.
EACH_PATH = [(5, 90), (37, 90), (37, 7)]

needs_gpu = pytest.mark.skipif(cuda.unsupported_device() is not None, reason="needs a Hopper GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.fixture(autouse=True)
def no_plans():
    """A plan holds the limits and the kernels that a test has patched."""
    dispatch.forget_choices()
    yield
    dispatch.forget_choices()


def normal(rng, shape, dtype=mx.bfloat16):
    return mx.array(rng.standard_normal(shape, np.float32)).astype(dtype)


def host(x):
    return np.array(x.astype(mx.float32)).astype(np.float64)


def unaligned(x):
    """The same values, one element into a buffer."""
    return mx.concatenate([mx.zeros(1, x.dtype), x.reshape(-1)])[1:].reshape(x.shape)


def on_cpu(function, *args):
    with mx.stream(mx.cpu):
        result = function(*args)
        mx.eval(result)
    return result


def assert_same_blocks(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_array_equal(np.array(ours), np.array(theirs))


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("shape", "rotated", "pos"), [((37, 4, 128), 64, 131000), ((3, 24, 256), 96, 0)])
def test_norm_rotate(rng, dtype, shape, rotated, pos):
    rotation = plain.Rotation(plain.Rotation.from_base(1e7, rotated).frequencies, 1.125)
    args = (unaligned(normal(rng, shape, dtype)), normal(rng, shape[-1:], dtype), rotation, pos)
    assert_same_but_for_last_bits(cuda.norm_rotate(*args), on_cpu(plain.norm_rotate, *args))


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("blocks", "first"), [(1, 32767), (203, 5)])
def test_pool(rng, dtype, blocks, first):
    raw, weight = normal(rng, (blocks * RATIO, 128), dtype), normal(rng, (128,), dtype)
    args = (raw, weight, plain.Rotation.from_base(1e7, 64), RATIO, first)
    assert_same_but_for_last_bits(cuda.pool(*args), on_cpu(plain.pool, *args))


def assert_same_but_for_last_bits(got, expected):
    """A reciprocal root or a sine can differ in its last bit, which now and then tips a rounding."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    ours, theirs = host(got), host(expected)
    assert np.mean(ours == theirs) > 0.99
    assert np.abs(ours - theirs).max() <= 2 * ROUNDING[got.dtype] * np.abs(theirs).max()


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "blocks", "pos"), [(1, 1, 3), (5, 9001, 35999), (203, 331, 0), (97, 64, 900)]
)
def test_scores(rng, dtype, rows, blocks, pos):
    args = (normal(rng, (rows, 4, 128), dtype), normal(rng, (blocks, 128), dtype), pos, RATIO)
    got, expected = np.array(cuda.scores(*args)), np.array(on_cpu(plain.scores, *args))
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)
    # Where every head is negative only the tie term is left.
    np.testing.assert_array_equal(got[expected <= 0], expected[expected <= 0])


@needs_gpu
def test_scores_of_unaligned_views(rng):
    queries, pooled = normal(rng, (35, 4, 128)), normal(rng, (777, 128))
    got = cuda.scores(unaligned(queries), unaligned(pooled), 3000, RATIO)
    np.testing.assert_array_equal(np.array(got), np.array(cuda.scores(queries, pooled, 3000, RATIO)))


def awkward_scores(rng, blocks):
    """One row for each way of making a selection hard."""
    ramp = np.arange(blocks, dtype=np.float32)
    rows = [
        rng.standard_normal(blocks),
        rng.integers(0, 3, blocks),
        rng.choice([0.0, -0.0], blocks),
        rng.choice([np.inf, -np.inf, 1e-40, -1e-40, 0.0, 3e38], blocks),
        np.where(rng.random(blocks) < 0.005, np.nan, rng.standard_normal(blocks)),
        1 + rng.integers(0, 2000, blocks) * 2.0**-23,
        np.where(ramp < 300, 1.0, -np.inf),
        np.full(blocks, -np.inf),
        ramp,
        ramp * np.float32(-plain.TIE_STEP),
    ]
    return mx.array(np.array(rows, np.float32))


@needs_gpu
@pytest.mark.parametrize("blocks", [1, 7, 512, 513, 4096, 4099, 32768, 32771, 70001])
@pytest.mark.parametrize("topk", [1, 37, 512])
def test_top_blocks_equal_plain(rng, blocks, topk):
    scores = awkward_scores(rng, blocks)
    for pos in (0, 2 * blocks, RATIO * blocks):
        args = (scores, topk, pos, RATIO)
        assert_same_blocks(cuda.top_blocks(*args), on_cpu(plain.top_blocks, *args))


@needs_gpu
@pytest.mark.parametrize(("rows", "blocks"), [(1, 33001), (301, 75), (333, 4711)])
@pytest.mark.parametrize("workspace", [2**19, 2**22, selection.WORKSPACE_BYTES])
def test_select_is_top_blocks_of_scores(rng, rows, blocks, workspace):
    # Few distinct keys make ties, and small workspaces make chunks.
    pooled = normal(rng, (500, 128))[mx.array(rng.integers(0, 500, blocks))]
    queries, pos = normal(rng, (rows, 4, 128)), max(RATIO * blocks - rows, 0)
    with mock.patch.object(selection, "WORKSPACE_BYTES", workspace):
        got = cuda.select(queries, pooled, 512, pos, RATIO)
    scores = cuda.scores(queries, pooled, pos, RATIO)
    assert_same_blocks(got, on_cpu(plain.top_blocks, scores, 512, pos, RATIO))


@needs_gpu
def test_select_many_rows_in_several_rounds_of_maxima(rng):
    queries, pooled, pos = normal(rng, (203, 4, 128)), normal(rng, (40_003, 128)), 159_800
    with mock.patch.object(selection, "WORKSPACE_BYTES", 2**25):
        got = cuda.select(queries, pooled, 300, pos, RATIO)
    assert_same_blocks(got, cuda.top_blocks(cuda.scores(queries, pooled, pos, RATIO), 300, pos, RATIO))


@needs_gpu
@pytest.mark.parametrize(("rows", "blocks"), [(1, 32768), (101, 5003)])
def test_select_differs_from_plain_only_at_the_cut(rng, rows, blocks):
    queries, pooled, pos = normal(rng, (rows, 4, 128)), normal(rng, (blocks, 128)), RATIO * blocks - rows
    ids, valid = map(np.array, cuda.select(queries, pooled, 512, pos, RATIO))
    assert valid.all()
    assert (np.diff(ids) > 0).all()
    scores = np.array(on_cpu(plain.scores, queries, pooled, pos, RATIO))
    kept = np.take_along_axis(scores, ids, axis=1)
    np.put_along_axis(scores, ids, -np.inf, axis=1)
    assert (kept.min(axis=1) >= scores.max(axis=1) - 2e-5).all()


def peak_bytes(function, *args):
    mx.eval(args)
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(function(*args))
    return mx.get_peak_memory() - before


@needs_gpu
@pytest.mark.parametrize("context", [2**17, 2**20])
def test_select_memory_is_bounded(context):
    queries, pooled = (
        mx.random.normal(shape, mx.bfloat16, key=mx.random.key(0))
        for shape in ((2048, 4, 128), (context // RATIO, 128))
    )
    assert peak_bytes(cuda.select, queries, pooled, 512, context - 2048, RATIO) < 256 * 2**20


@pytest.fixture(params=[pytest.param("kernel", marks=needs_gpu), "fallback"])
def attend(request):
    def on_the_cpu(*args):
        # A GPU would multiply the fallback's float32 operands in TF32.
        with mx.stream(mx.cpu):
            return fast.attend(*args)

    return cuda.attend if request.param == "kernel" else on_the_cpu


def attention_operands(rng, dtype, rows, heads, key_heads, pos, kept):
    """The cache has spare room full of NaN, and the ids come in no order."""
    cache = rng.standard_normal((2, key_heads, pos + rows + 9, 256), np.float32)
    cache[:, :, pos + rows :] = np.nan
    keys, values = (mx.array(x).astype(dtype) for x in cache)
    ids, valid = np.zeros((rows, kept), np.int32), np.zeros((rows, kept), bool)
    for row in range(rows):
        chosen = rng.permutation((pos + row + 1) // RATIO)[:kept]
        slots = rng.permutation(kept)[: len(chosen)]
        ids[row, slots], valid[row, slots] = chosen, True
    # Sharp weights, under which a missed token shows.
    return 3 * normal(rng, (rows, heads, 256), dtype), keys, values, mx.array(ids), mx.array(valid)


def assert_attends(got, q, keys, values, ids, valid, pos):
    """Each weight is rounded once and so is the result, which bounds every element's error."""
    limit = ROUNDING[q.dtype]
    assert (got.shape, got.dtype) == (q.shape, q.dtype)
    got, q, keys, values, ids, valid = *map(host, (got, q, keys, values)), np.array(ids), np.array(valid)
    for row in range(len(q)):
        end = pos + row + 1
        blocks = (ids[row, valid[row], None] * RATIO + np.arange(RATIO)).ravel()
        tokens = np.concatenate([blocks, np.arange(end // RATIO * RATIO, end)])
        logits = q[row].reshape(len(keys), -1, 256) @ keys[:, tokens].swapaxes(1, 2) / 16
        weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        expected, reach = (
            (weights @ v).reshape(-1, 256) for v in (values[:, tokens], abs(values[:, tokens]))
        )
        assert np.all(abs(got[row] - expected) <= limit * (abs(expected) + reach)), f"row {row}"


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "heads", "key_heads", "pos", "kept"),
    [
        (1, 24, 2, 9001, 512),
        (7, 24, 2, 40002, 512),
        (269, 24, 2, 0, 21),
        (6, 16, 1, 70, 3),
        (133, 24, 2, 2500, 200),
        # Rows that hardly overlap, split and whole.
        (35, 24, 2, 20002, 512),
        (270, 24, 2, 9000, 37),
        # The first rows overlap, and the last do not.
        (700, 24, 2, 0, 9),
    ],
)
def test_attend(rng, dtype, rows, heads, key_heads, pos, kept):
    operands = attention_operands(rng, dtype, rows, heads, key_heads, pos, kept)
    assert_attends(cuda.attend(*operands, pos, RATIO, 1 / 16), *operands, pos)


@needs_gpu
@pytest.mark.parametrize(("rows", "kept"), EACH_PATH)
def test_attend_unaligned_views(rng, rows, kept):
    q, keys, values, ids, valid = attention_operands(rng, mx.bfloat16, rows, 24, 2, 700, kept)
    got = cuda.attend(*map(unaligned, (q, keys, values)), ids, valid, 700, RATIO, 1 / 16)
    assert_attends(got, q, keys, values, ids, valid, 700)


def reversed_in_memory(x):
    return mx.contiguous(x[::-1, ::-1])[::-1, ::-1]


LAYOUTS = {
    "first axes swapped": lambda x: mx.contiguous(x.swapaxes(0, 1)).swapaxes(0, 1),
    "transposed": lambda x: mx.contiguous(x.T).T,
    "reversed": reversed_in_memory,
    "odd pitch": lambda x: mx.concatenate([x, x[..., :3]], axis=-1)[..., :-3],
}


@needs_gpu
@pytest.mark.parametrize(("rows", "kept"), EACH_PATH)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_attend_to_strided_operands(rng, rows, kept, layout):
    operands = attention_operands(rng, mx.bfloat16, rows, 24, 2, 700, kept)
    expected = cuda.attend(*operands, 700, RATIO, 1 / 16)
    for place, operand in enumerate(operands):
        given = (*operands[:place], LAYOUTS[layout](operand), *operands[place + 1 :])
        assert mx.array_equal(cuda.attend(*given, 700, RATIO, 1 / 16), expected), place


@needs_gpu
@pytest.mark.parametrize(("rows", "kept"), [*EACH_PATH, (600, 90)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("operand", ["query", "key", "value"])
def test_a_number_that_is_not_finite_spoils_only_the_rows_that_read_it(rng, rows, kept, bad, operand):
    q, keys, values, ids, valid = attention_operands(rng, mx.bfloat16, rows, 24, 2, 700, kept)
    block = ids[3].min().item()
    readers = np.arange(rows) == 3 if operand == "query" else (np.array(ids) == block).any(axis=1)
    given = {"query": mx.array(q), "key": mx.array(keys), "value": mx.array(values)}
    given[operand][(3, 0) if operand == "query" else (0, block * RATIO)] = bad
    got = cuda.attend(*given.values(), ids, valid, 700, RATIO, 1 / 16)
    np.testing.assert_array_equal(~np.isfinite(host(got)).all(axis=(1, 2)), readers)
    clean = cuda.attend(q, keys, values, ids, valid, 700, RATIO, 1 / 16)
    assert_attends(mx.where(mx.array(readers)[:, None, None], clean, got), q, keys, values, ids, valid, 700)


@needs_gpu
@pytest.mark.parametrize(("rows", "kept"), EACH_PATH)
def test_attend_follows_the_scale(rng, rows, kept):
    q, *rest = attention_operands(rng, mx.bfloat16, rows, 24, 2, 700, kept)
    for factor in (1, 2, 1):
        assert_attends(cuda.attend(q, *rest, 700, RATIO, factor / 16), factor * q, *rest, 700)


@pytest.mark.parametrize(("rows", "first_unseen"), [(5, 19), (37, 26)])
def test_attend_ignores_blocks_that_a_row_cannot_see(rng, attend, rows, first_unseen):
    q, keys, values, ids, valid = attention_operands(rng, mx.bfloat16, rows, 24, 2, 70, 30)
    wild = mx.where(valid, ids, mx.array(rng.choice([-5, first_unseen, 2**30], ids.shape).astype(np.int32)))
    got = attend(q, keys, values, wild, mx.ones_like(valid), 70, RATIO, 1 / 16)
    assert_attends(got, q, keys, values, ids, valid, 70)


@pytest.mark.parametrize(("rows", "kept"), EACH_PATH)
@pytest.mark.parametrize("order", ["ascending", "repeated in place", "repeated after a gap"])
def test_attend_counts_a_block_once(rng, attend, rows, kept, order):
    q, keys, values, ids, valid = attention_operands(rng, mx.bfloat16, rows, 24, 2, 700, kept)
    ids = np.sort(np.array(ids))
    given = {
        "ascending": ids,
        "repeated in place": np.repeat(ids, 2, axis=1),
        "repeated after a gap": np.concatenate([ids, np.full((rows, 1), -1, np.int32), ids], axis=1),
    }[order]
    got = attend(q, keys, values, mx.array(given), mx.array(given >= 0), 700, RATIO, 1 / 16)
    assert_attends(got, q, keys, values, mx.array(ids), valid, 700)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("pos", [800, 9000])
def test_attend_follows_logits_that_keep_rising(rng, dtype, pos):
    q, keys, values, ids, valid = attention_operands(rng, dtype, 270, 24, 2, pos, 100)
    rise = mx.array(np.linspace(0, 2, keys.shape[1], dtype=np.float32)[:, None]).astype(dtype)
    operands = (q / 3 + 1, keys + rise, values, ids, valid)
    assert_attends(cuda.attend(*operands, pos, RATIO, 1 / 16), *operands, pos)


@needs_gpu
@pytest.mark.parametrize("rows", [1, 35])
def test_attend_at_the_longest_context(rng, rows):
    q, keys, values, ids, valid = attention_operands(rng, mx.bfloat16, rows, 12, 1, 4097, 300)
    tokens = 4097 + rows
    skipped = (attention.MOST_TOKENS - tokens) // RATIO
    far = [mx.concatenate([mx.zeros((1, RATIO * skipped, 256), x.dtype), x], axis=1) for x in (keys, values)]
    got = cuda.attend(q, *far, ids + skipped, valid, 4097 + RATIO * skipped, RATIO, 1 / 16)
    assert_attends(got, q, keys, values, ids, valid, 4097)


@needs_gpu
@pytest.mark.parametrize("rows", [3, 270])
def test_attend_as_planned_for_other_cards(rng, monkeypatch, rows):
    monkeypatch.setattr(attention, "architecture", lambda: "sm_80")
    operands = attention_operands(rng, mx.bfloat16, rows, 24, 2, 2500, 200)
    assert_attends(cuda.attend(*operands, 2500, RATIO, 1 / 16), *operands, 2500)


@needs_gpu
def test_attend_does_not_copy_a_cut_cache(rng):
    q, keys, values, ids, valid = attention_operands(rng, mx.bfloat16, 1, 24, 2, 9001, 512)
    cut = (keys[:, :9002], values[:, :9002])
    assert peak_bytes(cuda.attend, q, *cut, ids, valid, 9001, RATIO, 1 / 16) < keys.nbytes // 4


@needs_gpu
def test_decoding_follows_the_position_also_under_compile(rng):
    """One plan serves all these positions, which cross from one page of them to the next."""
    q, _, _, ids, valid = attention_operands(rng, mx.bfloat16, 1, 24, 2, 252, 20)
    keys, values = normal(rng, (2, 260, 256)), normal(rng, (2, 260, 256))
    queries, pooled = normal(rng, (1, 4, 128)), normal(rng, (70, 128))

    def step(q, queries, pos):
        return cuda.attend(q, keys, values, ids, valid, pos, RATIO, 1 / 16), cuda.select(
            queries, pooled, 70, pos, RATIO
        )

    for pos in range(252, 260):
        for run in (mx.compile(step), step):
            out, (_, seen) = run(q, queries, pos)
            assert_attends(out, q, keys, values, ids, valid, pos)
            assert np.array(seen).sum() == (pos + 1) // RATIO


def small_layer(kernels):
    """The real heads, on a narrow hidden state."""
    rng, rotation = np.random.default_rng(7), plain.Rotation.from_base(1e7, 64)

    def dense(outputs, inputs=64):
        return qsa.Dense(normal(rng, (outputs, inputs)) * inputs**-0.5)

    weights = qsa.Weights(
        query_norm=normal(rng, (128,)), key_norm=normal(rng, (128,)), rotation=rotation, projection=dense(640)
    )
    return qsa.Attention(
        indexer=qsa.Indexer(qsa.Config(topk=20), weights, kernels),
        query=dense(24 * 512),
        key=dense(512),
        value=dense(512),
        output=dense(64, 24 * 256),
        query_norm=normal(rng, (256,)),
        key_norm=normal(rng, (256,)),
        rotation=rotation,
        kernels=kernels,
    )


@needs_gpu
def test_a_layer_on_the_kernels_follows_the_plain_one(rng):
    pieces, outputs = [normal(rng, (1, rows, 64)) for rows in (150, 1, 1, 1, 37, 1)], []
    for layer in map(small_layer, (fast.KERNELS, qsa.Kernels())):
        cache, routing = layer.new_cache(), qsa.Routing(large=True, flash=True)
        outputs.append(np.concatenate([host(layer(x, cache, routing)[0]) for x in pieces]))
    errors = np.linalg.norm(outputs[0] - outputs[1], axis=1) / np.linalg.norm(outputs[1], axis=1)
    # A tipped rounding can change a block at the cut, and with it that row.
    assert np.sum(errors > 2**-6) <= 2


def zeros(*shape, dtype=mx.bfloat16):
    return mx.zeros(shape, dtype)


ROTATION = plain.Rotation.from_base(1e7, 64)
BLOCKS = (zeros(2, 3, dtype=mx.int32), zeros(2, 3, dtype=mx.bool_))
GOOD = {
    "norm_rotate": (zeros(2, 4, 128), zeros(128), ROTATION, 5),
    "pool": (zeros(8, 128), zeros(128), ROTATION, RATIO, 5),
    "scores": (zeros(2, 4, 128), zeros(600, 128), 5, RATIO),
    "top_blocks": (zeros(2, 600, dtype=mx.float32), 512, 5, RATIO),
    "select": (zeros(2, 4, 128), zeros(600, 128), 512, 5, RATIO),
    "attend": (zeros(2, 24, 256), zeros(2, 9, 256), zeros(2, 9, 256), *BLOCKS, 5, RATIO, 1 / 16),
}


@pytest.mark.parametrize("operation", GOOD)
def test_real_sizes_need_only_the_device(operation):
    assert cuda.unsupported(operation, *GOOD[operation]) == cuda.unsupported_device(operation)


@pytest.mark.parametrize(
    ("operation", "index", "value", "reason"),
    [
        ("norm_rotate", 1, zeros(128, dtype=mx.float32), "bfloat16"),
        ("norm_rotate", 2, plain.Rotation.from_base(1e7, 130), "frequencies"),
        ("norm_rotate", 3, mx.array(5), "Python int"),
        ("pool", 0, zeros(7, 128), "whole blocks"),
        ("pool", 1, zeros(64), "share a width"),
        ("scores", 0, zeros(2, 3, 128), "4 heads"),
        ("scores", 1, zeros(0, 128), "empty"),
        ("scores", 3, 0, "ratio"),
        ("top_blocks", 0, zeros(2, 600), "float32"),
        ("top_blocks", 1, 513, "1 to 512"),
        ("select", 3, -1, "position"),
        ("attend", 0, zeros(2, 34, 256), "query heads"),
        ("attend", 2, zeros(2, 8, 256), "shaped like"),
        ("attend", 3, zeros(2, 3, dtype=mx.int64), "int32"),
        ("attend", 5, 8, "past the 9 keys"),
    ],
)
def test_other_arguments_are_refused(operation, index, value, reason):
    args = list(GOOD[operation])
    args[index] = value
    assert reason in cuda.unsupported(operation, *args)
    with pytest.raises(ValueError, match=reason):
        getattr(cuda, operation)(*args)


@pytest.mark.parametrize("blocks", [1, 2048, 32768, 65537, 2**20, limits.MOST_BLOCKS])
def test_a_chunk_fits_the_workspace(blocks):
    with mock.patch.object(selection, "multiprocessors", lambda: 132):
        assert 0 < selection.chunk_rows(blocks) * blocks * 4.5 <= selection.WORKSPACE_BYTES


def test_fast_falls_back_and_says_why(rng):
    queries, pooled = normal(rng, (3, 2, 16), mx.float32), normal(rng, (40, 16), mx.float32)
    choice = fast.choose("select", queries, pooled, 8, 157, RATIO)
    assert choice.implementation == "plain MLX"
    assert choice.reason
    expected = plain.top_blocks(plain.scores(queries, pooled, 157, RATIO), 8, 157, RATIO)
    assert_same_blocks(fast.select(queries, pooled, 8, 157, RATIO), expected)


@needs_gpu
@pytest.mark.parametrize("operation", GOOD)
def test_fast_takes_the_kernels(operation):
    assert fast.choose(operation, *GOOD[operation]) == dispatch.Choice(
        getattr(fast, operation), "CUDA kernel"
    )
