"""A whole eager call of the indexer: project, cache, pool and select."""

from dataclasses import dataclass

import mlx.core as mx

from qsabench.kernels.qsa.cache import IndexerCache, written
from qsabench.kernels.qsa.parts import PLAIN, Config, Kernels, Weights, check_call, queries_and_keys
from qsabench.kernels.qsa.routing import Routing
from qsabench.kernels.qsa.selection import Selection, select


@dataclass(frozen=True, eq=False)
class Indexer:
    config: Config
    weights: Weights
    kernels: Kernels = PLAIN

    def __call__(
        self, x: mx.array, cache: IndexerCache, routing: Routing | None = None, *, supplied: bool = False
    ) -> Selection:
        """Add S rows at `cache.offset`, which stays where it is, and select for them.

        `x` is the hidden state [1, S, E] or, if `supplied`, its projection [1, S, (H + 1) * D].
        """
        config, weights, kernels = self.config, self.weights, self.kernels
        check_call(x, supplied, config, weights, cache.ratio)
        queries, keys = queries_and_keys(x, supplied, config, weights)
        rows, pos, ratio = x.shape[1], cache.offset, config.ratio
        first, blocks = cache.first_unpooled, (pos + rows) // ratio

        cache.raw = written(cache.raw, keys[None], pos, cache.reserved_raw)
        if blocks > first:
            raw = cache.raw[0, first * ratio : blocks * ratio]
            new = kernels.pool(raw, weights.key_norm, weights.rotation, ratio, first)
            cache.pooled = written(cache.pooled, new[None], first, cache.reserved_pooled)
        cache.pooled_len = blocks
        if cache.pooled is None or blocks <= config.topk:
            return Selection("none")

        queries = kernels.norm_rotate(queries, weights.query_norm, weights.rotation, pos)
        routing = routing or Routing.usual(rows, pos)
        return select(queries, cache.pooled[0, :blocks], pos, config, routing, kernels)
