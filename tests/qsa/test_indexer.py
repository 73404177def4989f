import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from qsabench.kernels import qsa
from qsabench.kernels.qsa import plain
from tests.qsa import by_hand
from tests.qsa.by_hand import CONFIG, HIDDEN, ROUTINGS, normal, sets_of

WEIGHTS = by_hand.weights()
INDEXER = qsa.Indexer(CONFIG, WEIGHTS)
SEQUENCE = normal(0, 1, 120, HIDDEN)
VISIBLE = by_hand.visible_sets(SEQUENCE, WEIGHTS)


def filled(tokens):
    cache = qsa.IndexerCache()
    INDEXER(normal(4, 1, tokens, HIDDEN), cache)
    cache.advance(tokens)
    return cache


@pytest.mark.usefixtures("exact_float32")
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 1, 2, 7, 20]), st.sampled_from(list(ROUTINGS)), st.integers(0, 5)),
        max_size=6,
    )
)
def test_any_calls_lanes_and_tiles_give_the_defined_sets(calls):
    cache = qsa.IndexerCache()
    for rows, lane, extra in calls:
        if extra:
            # A wrong guess that is taken back must leave no trace.
            INDEXER(normal(9, 1, extra, HIDDEN), cache)
            cache.advance(extra)
            assert cache.trim(extra) == extra
        pos = cache.offset
        selection = INDEXER(SEQUENCE[:, pos : pos + rows], cache, replace(ROUTINGS[lane], tile=extra))
        assert sets_of(selection, rows, pos) == VISIBLE[pos : pos + rows]
        assert (cache.offset, cache.pooled_len) == (pos, (pos + rows) // 4)
        cache.advance(rows)


@pytest.mark.parametrize(
    ("rows", "switches", "lane"),
    [
        (1, {"large": True}, "dense"),
        (1, {"flash": True, "decode": True}, "flash"),
        (1, {"decode": True, "gather": True}, "decode_tokens"),
        (2, {"flash": True, "decode": True}, "dense"),
        (2, {"large": True, "gather": True}, "flash_prefill"),
        (8, {"gather": True, "minimum": 108, "tile": 8}, "gather_rows"),
        (8, {"gather": True, "minimum": 109}, "dense"),
        (8, {"gather": True, "minimum": 0, "tile": 7}, "dense"),
        (9, {"gather": True, "minimum": 0}, "dense"),
    ],
)
def test_the_first_rule_that_applies_wins(rows, switches, lane):
    assert qsa.Routing(**switches).lane(rows, 100) == lane


def test_the_usual_routing():
    sizes = [(1, 9000), (8, 16376), (8, 9000), (32, 32768), (31, 32768), (32, 32767)]
    lanes = [qsa.Routing.usual(*size).lane(*size) for size in sizes]
    assert lanes == ["flash", "gather_rows", "dense", "flash_prefill", "dense", "dense"]


def test_nothing_is_selected_while_every_block_is_kept():
    assert INDEXER(SEQUENCE[:, :15], qsa.IndexerCache()).lane == "none"
    assert INDEXER(SEQUENCE[:, :16], qsa.IndexerCache()).lane == "dense"


def test_gathered_rows_have_fillers_first_and_then_rising_scores():
    queries, pooled = normal(0, 16, 3, 16), normal(1, 4, 16)
    tokens, valid = qsa.select(queries, pooled, 0, CONFIG, ROUTINGS["gather_rows"]).arrays
    ranked, real = plain.ranked_blocks(plain.scores(queries, pooled, 0, 4), 3, 0, 4)
    assert mx.array_equal(tokens[:, :12:4], mx.where(real, ranked * 4, 0))
    assert valid[4].tolist() == [False] * 8 + [True] * 5 + [False] * 3


def test_buffers_appear_when_needed_and_at_least_double():
    cache = filled(3)
    assert cache.raw.shape == (1, 256, 16)
    assert cache.pooled is None and cache.mirror is None
    kept = cache.raw[0, :3]
    for rows, size in [(700, 768), (100, 1536)]:
        INDEXER(normal(5, 1, rows, HIDDEN), cache, ROUTINGS["flash_prefill"])
        cache.advance(rows)
        assert cache.raw.shape[1] == size
    assert mx.array_equal(cache.raw[0, :3], kept) and not mx.any(cache.raw[0, 803:])
    assert mx.array_equal(cache.mirror[0, 0], cache.pooled[0].T)


def test_trim_erases_nothing_and_stops_at_the_start():
    cache = filled(10)
    assert (cache.trim(3), cache.offset, cache.pooled_len) == (3, 7, 1)
    assert (cache.trim(99), cache.offset, cache.pooled_len) == (7, 0, 0)
    assert mx.any(cache.raw[0, 9]) and mx.any(cache.pooled[0, 1])


def test_reserve_only_raises_and_holds_for_later_buffers():
    cache = filled(3)
    cache.reserve(1000, 300)
    cache.reserve(10, 10)
    INDEXER(SEQUENCE[:, :1], cache)
    assert (cache.raw.shape[1], cache.pooled.shape[1]) == (1000, 300)


def test_supplied_rows_stand_in_for_the_projection():
    indexer = qsa.Indexer(CONFIG, replace(WEIGHTS, projection=None))
    selection = indexer(WEIGHTS.projection(SEQUENCE), qsa.IndexerCache(), supplied=True)
    assert sets_of(selection, 120, 0) == VISIBLE
    with pytest.raises(ValueError, match="supplied=True"):
        indexer(SEQUENCE, qsa.IndexerCache())


@pytest.mark.parametrize(
    ("lane", "tf32", "selecting"),
    [
        ("flash_prefill", False, {"select"}),
        ("flash_prefill", True, {"scores", "top_blocks"}),
        ("gather_rows", False, {"scores", "top_blocks"}),
    ],
)
def test_given_kernels_do_the_work(lane, tf32, selecting):
    used = set()

    def noting(name, function):
        return lambda *arguments: used.add(name) or function(*arguments)

    def both(queries, pooled, topk, pos, ratio):
        return plain.top_blocks(plain.scores(queries, pooled, pos, ratio), topk, pos, ratio)

    functions = {name: getattr(plain, name) for name in ("norm_rotate", "pool", "scores", "top_blocks")}
    kernels = qsa.Kernels(**{name: noting(name, f) for name, f in (functions | {"select": both}).items()})
    config = replace(CONFIG, tf32=tf32)
    found, expected = (
        qsa.Indexer(config, WEIGHTS, each)(SEQUENCE, qsa.IndexerCache(), ROUTINGS[lane])
        for each in (kernels, qsa.Kernels())
    )
    assert used == {"norm_rotate", "pool"} | selecting
    assert sets_of(found, 120, 0) == sets_of(expected, 120, 0)


@pytest.mark.parametrize(
    ("x", "ratio", "message"),
    [
        (mx.zeros((2, 4, 64)), 4, "one sequence"),
        (mx.zeros((1, 0, 64)), 4, "at least one row"),
        (mx.zeros((1, 4, 64), mx.int32), 4, "bfloat16"),
        (mx.zeros((1, 4, 63)), 4, "64 wide"),
        (mx.zeros((1, 4, 64)), 8, "blocks of 8"),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(x, ratio, message):
    cache = qsa.IndexerCache(ratio)
    with pytest.raises(ValueError, match=message):
        INDEXER(x, cache, supplied=True)
    assert cache.raw is None


def test_the_operator_imports_nothing_of_the_harness(pytestconfig):
    code = "import sys, qsabench.kernels.qsa; print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code], cwd=pytestconfig.rootpath, text=True
    ).split()
    ours = {name for name in modules if name.startswith("qsabench.")}
    others = {name for name in ours if name.split(".")[1] != "kernels"}
    assert others == {
        "qsabench.base",
        "qsabench.base.counting",
        "qsabench.machine",
        "qsabench.machine.backend",
    }
    assert not {"pydantic", "typer", "rich", "scipy"} & set(modules)
