import re
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

from qsabench.jobs.golden.reference.replay import without_cpu_compiler
from qsabench.kernels import qsa
from qsabench.kernels.qsa import fast, plain
from tests.qsa import by_hand
from tests.qsa.by_hand import CONFIG, HIDDEN, ROUTINGS, normal, wide

WEIGHTS = by_hand.weights()
LAYER = qsa.Attention(
    indexer=qsa.Indexer(CONFIG, WEIGHTS),
    query=qsa.Dense(normal(10, 6 * 2 * 32, HIDDEN) / 4),
    key=qsa.Dense(normal(11, 2 * 32, HIDDEN)),
    value=qsa.Dense(normal(12, 2 * 32, HIDDEN) / 4),
    output=qsa.Dense(normal(13, HIDDEN, 6 * 32) / 8),
    query_norm=normal(14, 32),
    key_norm=normal(15, 32),
    rotation=WEIGHTS.rotation,
)
SEQUENCE = normal(0, 1, 45, HIDDEN)


@pytest.fixture(scope="module")
def expected():
    def project(layer, width):
        return (wide(SEQUENCE[0]) @ wide(layer.weight).T).reshape(45, -1, width)

    def placed(x, weight):
        return np.stack([by_hand.norm_rotate(row, weight, LAYER.rotation, p) for p, row in enumerate(x)])

    q, gate = np.split(project(LAYER.query, 64), 2, axis=-1)
    keys, values = placed(project(LAYER.key, 32), LAYER.key_norm), project(LAYER.value, 32)
    sets = by_hand.visible_sets(SEQUENCE, WEIGHTS)
    mixed = by_hand.attention(
        placed(q, LAYER.query_norm), keys.swapaxes(0, 1), values.swapaxes(0, 1), sets, 32**-0.5
    )
    return (mixed / (1 + np.exp(-gate))).reshape(45, -1) @ wide(LAYER.output.weight).T


def in_pieces(layer, routing):
    cache, outputs = layer.new_cache(), []
    for rows in (6, 1, 20, 1, 1, 7, 1, 8):
        layer(normal(9, 1, 3, HIDDEN), cache, routing)
        cache.trim(3)
        outputs.append(layer(SEQUENCE[:, cache.offset : cache.offset + rows], cache, routing))
    assert len(cache.state) == 4
    return wide(mx.concatenate(outputs, axis=1)[0])


@pytest.mark.parametrize("kind", [qsa.Indexer, qsa.CompiledIndexer])
@pytest.mark.parametrize("lane", ROUTINGS)
def test_every_lane_gives_the_defined_output(exact_float32, expected, lane, kind):
    with without_cpu_compiler():
        found = in_pieces(replace(LAYER, indexer=kind(CONFIG, WEIGHTS)), ROUTINGS[lane])
    np.testing.assert_allclose(found, expected, atol=5e-5)


@pytest.mark.parametrize("lane", ["dense", "flash_prefill"])
def test_rows_are_taken_a_few_at_a_time_when_memory_is_short(exact_float32, expected, monkeypatch, lane):
    monkeypatch.setattr(plain, "SCRATCH_BYTES", 9000)
    np.testing.assert_allclose(in_pieces(LAYER, ROUTINGS[lane]), expected, atol=5e-5)


@pytest.mark.parametrize("lane", ROUTINGS)
def test_the_default_device_is_as_near_as_tf32_allows(expected, lane):
    """TF32 keeps 11 bits, and may tip the choice between two blocks, which changes a whole row."""
    row_errors = np.abs(in_pieces(LAYER, ROUTINGS[lane]) - expected).max(axis=1)
    assert np.mean(row_errors < 2**-6 * np.abs(expected).max()) >= 0.9


def test_block_lanes_go_to_the_given_kernel():
    kernels = qsa.Kernels(attend=lambda q, *_: mx.zeros_like(q))
    layer = replace(LAYER, kernels=kernels)
    assert not mx.any(layer(SEQUENCE, layer.new_cache(), ROUTINGS["flash_prefill"]))


def test_the_ready_made_kernels_give_the_defined_output(exact_float32, expected):
    assert all(getattr(fast.KERNELS, name) is getattr(fast, name) for name in fast.OPERATORS)
    layer = replace(LAYER, indexer=qsa.Indexer(CONFIG, WEIGHTS, fast.KERNELS), kernels=fast.KERNELS)
    np.testing.assert_allclose(in_pieces(layer, qsa.Routing(large=True, flash=True)), expected, atol=5e-5)


def test_the_manuals_examples_run(pytestconfig):
    manual, names = (pytestconfig.rootpath / "docs" / "qsa.md").read_text(encoding="utf-8"), {}
    with without_cpu_compiler():
        for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
            exec(code, names)
    assert names["y"].dtype == mx.bfloat16 and mx.all(mx.isfinite(names["y"]))
