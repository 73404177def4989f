"""The whole attention layer, which reads what its indexer selects."""

from dataclasses import dataclass, field

import mlx.core as mx

from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.cache import IndexerCache, written
from qsabench.kernels.qsa.compiled import CompiledIndexer
from qsabench.kernels.qsa.indexer import Indexer
from qsabench.kernels.qsa.parts import PLAIN, Kernels
from qsabench.kernels.qsa.plain import Rotation
from qsabench.kernels.qsa.projection import Projection
from qsabench.kernels.qsa.routing import Routing
from qsabench.kernels.qsa.selection import Selection


@dataclass(eq=False)
class AttentionCache:
    """One sequence's keys and values, [Hkv, capacity, Dh], and its indexer's cache."""

    indexer: IndexerCache = field(default_factory=IndexerCache)
    keys: mx.array | None = None
    values: mx.array | None = None

    @property
    def offset(self) -> int:
        return self.indexer.offset

    @property
    def state(self) -> list[mx.array]:
        """The buffers, for `mx.eval`. Until a call selects, no output depends on the indexer's."""
        buffers = (self.keys, self.values, self.indexer.raw, self.indexer.pooled)
        return [buffer for buffer in buffers if buffer is not None]

    def trim(self, tokens: int) -> int:
        """Forget the last `tokens` tokens, and return how many there were."""
        return self.indexer.trim(tokens)


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention:
    """Gated grouped-query attention. The norms' weights are [Dh], which gives the numbers of heads.

    `query` has 2 * Dh outputs for each head: its query, and then its gate.
    """

    indexer: Indexer | CompiledIndexer
    query: Projection
    key: Projection
    value: Projection
    output: Projection
    query_norm: mx.array
    key_norm: mx.array
    rotation: Rotation
    kernels: Kernels = PLAIN

    def new_cache(self) -> AttentionCache:
        return AttentionCache(IndexerCache(self.indexer.config.ratio))

    def __call__(self, hidden: mx.array, cache: AttentionCache, routing: Routing | None = None) -> mx.array:
        """[1, S, E] from [1, S, E]. The rows join the cache, whose offset moves past them."""
        selection = self.indexer(hidden, cache.indexer, routing)
        rows, pos, width = hidden.shape[1], cache.offset, self.key_norm.shape[0]
        q, gate = mx.split(self.query(hidden).reshape(rows, -1, 2 * width), 2, axis=-1)
        k, v = (project(hidden).reshape(rows, -1, width) for project in (self.key, self.value))
        q = self.kernels.norm_rotate(q, self.query_norm, self.rotation, pos)
        k = self.kernels.norm_rotate(k, self.key_norm, self.rotation, pos)
        cache.keys = written(cache.keys, k.swapaxes(0, 1), pos, cache.indexer.reserved_raw)
        cache.values = written(cache.values, v.swapaxes(0, 1), pos, cache.indexer.reserved_raw)
        cache.indexer.advance(rows)

        ratio, scale = cache.indexer.ratio, width**-0.5
        mixed = attend_selection(q, cache.keys, cache.values, selection, pos, ratio, scale, self.kernels)
        return self.output((mixed * mx.sigmoid(gate)).astype(hidden.dtype).reshape(1, rows, -1))


def attend_selection(
    q: mx.array,
    keys: mx.array,
    values: mx.array,
    selection: Selection,
    pos: int,
    ratio: int,
    scale: float,
    kernels: Kernels = PLAIN,
) -> mx.array:
    """[S, Hq, Dh] attention over any lane's selection. Keys and values are [Hkv, at least T, Dh].

    The lanes that hold block ids go to `kernels.attend`, with the buffers whole: cutting off their spare
    capacity would make a kernel copy them.
    """
    lane, arrays, rows = selection.lane, selection.arrays, q.shape[0]
    if lane in ("none", "dense"):
        mask = arrays[0][0, 0] if arrays else plain.causal_mask(rows, pos + rows, pos)
        return plain.attend_mask(q, keys[:, : pos + rows], values[:, : pos + rows], mask, scale)
    ids, valid = arrays if len(arrays) == 2 else (arrays[0][None], mx.ones((1, arrays[0].size), mx.bool_))
    if lane in ("flash", "flash_prefill"):
        return kernels.attend(q, keys, values, ids, valid, pos, ratio, scale)
    return plain.attend_tokens(q, keys, values, ids, valid, scale)
