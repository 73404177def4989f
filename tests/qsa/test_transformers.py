"""An outside check of the selection."""

import inspect

import mlx.core as mx
import numpy as np
import pytest

from qsabench.kernels import qsa
from qsabench.kernels.qsa import plain
from tests.qsa.by_hand import normal, sets_of

TOKENS, KEPT = 301, 8


@pytest.mark.parametrize("seed", range(3))
def test_selections_equal_those_of_transformers_away_from_ties(exact_float32, seed):
    torch = pytest.importorskip("torch")
    model = pytest.importorskip("transformers.models.qwen4_exp.modeling_qwen4_exp")
    if "past_key_values" in inspect.signature(model.Qwen4ExpTextQSAIndexer.forward).parameters:
        pytest.skip("needs a transformers whose indexer takes sequence offsets, as 5.27 does")
    config = model.Qwen4ExpTextConfig(
        hidden_size=64,
        head_dim=256,
        indexer_n_heads=4,
        indexer_kv_heads=1,
        indexer_head_dim=128,
        indexer_budget=4 * KEPT,
        indexer_compress_ratio=4,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    )
    hidden = normal(seed, 1, TOKENS, 64)
    weights = qsa.Weights(
        query_norm=1 + normal(seed + 10, 128) / 4,
        key_norm=1 + normal(seed + 20, 128) / 4,
        rotation=qsa.Rotation.from_base(1e7, 64),
        projection=qsa.Dense(normal(seed + 30, 640, 64) / 8),
    )
    scores = []
    kernels = qsa.Kernels(scores=lambda *arguments: scores.append(plain.scores(*arguments)) or scores[0])
    ours = sets_of(
        qsa.Indexer(qsa.Config(topk=KEPT), weights, kernels)(hidden, qsa.IndexerCache()), TOKENS, 0
    )

    def tensor(array: mx.array):
        return torch.from_numpy(np.array(array))

    indexer = model.Qwen4ExpTextQSAIndexer(config, 0)
    with torch.no_grad():
        indexer.index_qk_proj.weight.copy_(tensor(weights.projection.weight))
        # Its norms multiply by 1 + weight.
        indexer.q_layernorm.weight.copy_(tensor(weights.query_norm - 1))
        indexer.k_layernorm.weight.copy_(tensor(weights.key_norm - 1))
        angles = model.Qwen4ExpTextRotaryEmbedding(config)(
            tensor(hidden), torch.arange(TOKENS).expand(3, 1, -1)
        )
        theirs = indexer(tensor(hidden), angles, torch.arange(TOKENS + 1)[None])[0].tolist()

    ranked = np.sort(np.array(scores[0]), axis=1)
    clear = [p for p, row in enumerate(ranked) if p < 4 * KEPT or row[-KEPT] - row[-KEPT - 1] > 1e-4]
    assert len(clear) > 0.95 * TOKENS
    assert [ours[p] for p in clear] == [set(theirs[p]) - {-1} for p in clear]
