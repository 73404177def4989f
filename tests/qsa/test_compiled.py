import json
import os
import shutil
from dataclasses import replace

import mlx.core as mx
import pytest

from qsabench.kernels import qsa
from qsabench.kernels.qsa import plain
from tests.qsa import by_hand
from tests.qsa.by_hand import CONFIG, HIDDEN, ROUTINGS, normal, sets_of

WEIGHTS = by_hand.weights(dtype=mx.bfloat16)
EVERY_LANE = [(1, "flash"), (13, "dense"), (1, "flash"), (1, "flash"), (1, "flash"), (5, "gather_rows")]
EVERY_LANE += [(5, "gather_rows"), (300, "flash_prefill"), (7, "dense"), (7, "dense"), (1, "flash")]


@pytest.fixture
def unfused():
    """On every device: these graphs have some thirty fused kernels, and on CUDA each compiles for seconds."""
    mx.disable_compile()
    yield
    if "MLX_DISABLE_COMPILE" not in os.environ:
        mx.enable_compile()


def rows_of(count, seed=0):
    return normal(seed, 1, count, HIDDEN, dtype=mx.bfloat16)


def follow_the_eager_indexer(calls, **options):
    """Returns the compiled indexer, and how often its Python code ran."""
    eager, compiled = qsa.Indexer(CONFIG, WEIGHTS), qsa.CompiledIndexer(CONFIG, WEIGHTS, **options)
    ours, theirs, traced = qsa.IndexerCache(), qsa.IndexerCache(), []
    with pytest.MonkeyPatch.context() as patch:
        pool = plain.pool
        patch.setattr(plain, "pool", lambda *arguments: traced.append(1) or pool(*arguments))
        for step, (rows, lane) in enumerate(calls):
            x = rows_of(rows, step)
            found, expected = compiled(x, ours, ROUTINGS[lane]), eager(x, theirs, ROUTINGS[lane])
            assert (found.lane, found.tail) == (expected.lane, expected.tail)
            assert [a.tolist() for a in found.arrays] == [a.tolist() for a in expected.arrays]
            if blocks := theirs.pooled_len:
                assert mx.array_equal(ours.pooled[:, :blocks], theirs.pooled[:, :blocks])
            for cache in (ours, theirs):
                cache.advance(rows)
                cache.trim(step % 3 == 2)
    return compiled, len(traced)


def test_fused_graphs_select_as_the_eager_indexer_does_and_are_traced_once_a_key():
    # The CPU compiles a fused kernel once, where CUDA compiles it for every rank and width of index.
    with mx.stream(mx.cpu):
        compiled, traces = follow_the_eager_indexer(EVERY_LANE)
    assert compiled.report()["traces"] == 7
    # On a CPU with no C++ compiler, MLX calls the function itself each time.
    assert traces == (7 if shutil.which("g++") else len(EVERY_LANE))


def test_chunks_do_not_change_the_selection(unfused):
    budgets = qsa.Budgets(selector_scratch_bytes=2 * 4 * 256, prefill_score_workspace_bytes=70 * 4 * 256 * 4)
    report = follow_the_eager_indexer(EVERY_LANE, budgets=budgets)[0].report()
    chunks = {key["mode"]: key["selector_chunk_rows"] for key in report["compiled_keys"]}
    assert chunks == {"update_only": 0, "blocks": 1, "row_tokens": 2, "dense_mask": 2, "prefill_blocks": 64}
    assert report["selector_dispatches"] == 2 + 2 * 3 + 5 + 2 * 4
    assert report["capacity_transitions"] == 1
    assert report["prefill_score_producers"] == {"mpp": 0, "mlx": 1}
    assert json.loads(json.dumps(report)) == report


@pytest.mark.parametrize("mode", ["blocks", "prefill_blocks", "dense_mask", "row_tokens"])
def test_a_forced_mode_works_with_fewer_blocks_than_it_may_keep(unfused, mode):
    compiled, cache = qsa.CompiledIndexer(CONFIG, WEIGHTS), qsa.IndexerCache()
    for pos in range(9):
        assert sets_of(compiled(rows_of(1), cache, mode=mode), 1, pos) == [set(range(pos + 1))]
        cache.advance(1)


def test_the_old_buffers_stay_as_they_were(unfused):
    compiled, cache = qsa.CompiledIndexer(CONFIG, WEIGHTS), qsa.IndexerCache()
    compiled(rows_of(4), cache)
    cache.advance(4)
    raw, pooled = cache.raw, cache.pooled
    compiled(rows_of(4, 1), cache)
    assert mx.any(cache.raw[0, 4:]) and mx.any(cache.pooled[0, 1:])
    assert not mx.any(raw[0, 4:]) and not mx.any(pooled[0, 1:])


def test_only_a_new_array_drops_the_graphs_and_reads_the_budgets(unfused):
    compiled = qsa.CompiledIndexer(CONFIG, WEIGHTS)
    compiled(rows_of(4), qsa.IndexerCache())
    compiled.budgets, compiled.weights = qsa.Budgets(selector_scratch_bytes=5), replace(WEIGHTS)
    assert (compiled.report()["calls"], compiled.report()["selector_scratch_bytes"]) == (1, 2**25)
    compiled.weights = replace(WEIGHTS, key_norm=WEIGHTS.key_norm * 1)
    assert (compiled.report()["calls"], compiled.report()["selector_scratch_bytes"]) == (0, 5)


def test_tensor_units_produce_only_the_scores_that_fit_them(unfused):
    for config, producer in [(qsa.Config(topk=1), "mpp"), (CONFIG, "mlx")]:
        compiled = qsa.CompiledIndexer(config, by_hand.weights(config, mx.bfloat16), tensor_units=True)
        compiled(rows_of(8), qsa.IndexerCache(), mode="prefill_blocks")
        assert compiled.report()["compiled_keys"][0]["prefill_score_producer"] == producer


@pytest.mark.parametrize(("mode", "message"), [("blocks", "one row"), ("flash", "one of blocks")])
def test_a_mode_that_cannot_be_is_refused(mode, message):
    with pytest.raises(ValueError, match=message):
        qsa.CompiledIndexer(CONFIG, WEIGHTS)(rows_of(2), qsa.IndexerCache(), mode=mode)
