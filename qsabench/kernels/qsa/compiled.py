"""The indexer as one compiled graph a call. Capacities are powers of two, so that few graphs are needed."""

from dataclasses import replace
from typing import Any, Literal

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa.cache import IndexerCache, capacity, padded
from qsabench.kernels.qsa.graph import leaves, make_graph
from qsabench.kernels.qsa.graph_cache import LANES, SMALLEST_CAPACITY, Budgets, GraphCache, GraphKey, Mode
from qsabench.kernels.qsa.parts import Config, Weights, check_call
from qsabench.kernels.qsa.routing import Routing
from qsabench.kernels.qsa.selection import Selection, trim_layout
from qsabench.machine.backend import active_backend, has_matrix_units

_MODES = {lane: mode for mode, lane in LANES.items()}
_PREFILL_ROW_STEP = 32


class CompiledIndexer:
    """An `Indexer` that runs each call as one compiled graph, and keeps its graphs for later calls.

    Replacing an array of `weights` drops the graphs, and only then is `budgets` read again.

    `tensor_units` says whether the device is an Apple GPU that has them; by default the device is asked.
    It decides `prefill_score_producer`, and through that the rows of a chunk.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        budgets: Budgets | None = None,
        tensor_units: bool | None = None,
    ) -> None:
        self.config, self.weights, self.budgets = config, weights, budgets or Budgets()
        if tensor_units is None:
            tensor_units = active_backend() == "metal" and has_matrix_units()
        self._tensor_units = tensor_units
        self._reset_graphs()

    def __call__(
        self,
        x: mx.array,
        cache: IndexerCache,
        routing: Routing | None = None,
        *,
        supplied: bool = False,
        mode: Mode | None = None,
    ) -> Selection:
        """As `Indexer`, but the cache gets new buffers and its old ones stay as they are.

        `mode` forces a lane. Of `routing`, `decode` and `tile` have no compiled form and are ignored.
        """
        config, weights = self.config, self.weights
        check_call(x, supplied, config, weights, cache.ratio)
        rows, pos, ratio = x.shape[1], cache.offset, config.ratio
        mode = mode or self._routed(rows, pos, routing or Routing.usual(rows, pos))
        if mode not in LANES:
            raise ValueError(f"mode should be one of {', '.join(LANES)}, not {mode!r}")
        if mode == "blocks" and rows > 1:
            raise ValueError(f"mode 'blocks' takes one row, not {rows}")

        blocks, window = (pos + rows) // ratio, ceil_div(rows, ratio)
        raw = self._bucketed(cache.raw, max(cache.reserved_raw, pos + rows, window * ratio), x.dtype)
        dtype = mx.result_type(raw, weights.key_norm)
        pooled = self._bucketed(cache.pooled, max(cache.reserved_pooled, blocks, window), dtype)
        room = min(capacity(raw) // ratio, capacity(pooled))
        first = min(max(blocks - window, 0), cache.pooled_len, room - window)

        graphs = self._current_graphs()
        key = self._key(x, raw, pooled, supplied, mode, graphs.budgets)
        arrays = [leaf for leaf in self._compiled_for if isinstance(leaf, mx.array)]
        cache.raw, cache.pooled, *chosen = graphs.run(
            key, make_graph(key, config, weights), x, raw, pooled, mx.array(pos), mx.array(first), *arrays
        )
        cache.pooled_len = blocks
        return Selection.of(
            LANES[mode], trim_layout(LANES[mode], tuple(chosen), pos + rows, config), pos, ratio
        )

    def report(self) -> dict[str, Any]:
        """The counters and the graphs' keys since the weights last changed, ready for JSON."""
        return self._current_graphs().report()

    def _routed(self, rows: int, pos: int, routing: Routing) -> Mode:
        if (pos + rows) // self.config.ratio <= self.config.topk:
            return "update_only"
        return _MODES[replace(routing, decode=False, tile=0).lane(rows, pos)]

    def _bucketed(self, buffer: mx.array | None, need: int, dtype: mx.Dtype) -> mx.array:
        size = 1 << (max(capacity(buffer), need, SMALLEST_CAPACITY) - 1).bit_length()
        return mx.zeros((1, size, self.config.head_dim), dtype) if buffer is None else padded(buffer, size)

    def _reset_graphs(self) -> None:
        self._compiled_for = [*leaves(self.config), *leaves(self.weights)]
        self._graphs = GraphCache(self.budgets, self.weights.rotation.amplitude)

    def _current_graphs(self) -> GraphCache:
        now = [*leaves(self.config), *leaves(self.weights)]
        if len(now) != len(self._compiled_for) or not all(map(_same, now, self._compiled_for)):
            self._reset_graphs()
        return self._graphs

    def _key(
        self, x: mx.array, raw: mx.array, pooled: mx.array, supplied: bool, mode: Mode, budgets: Budgets
    ) -> GraphKey:
        config, rows, blocks = self.config, x.shape[1], capacity(pooled)
        producer: Literal["none", "mpp", "mlx"] = "none"
        budget = budgets.selector_scratch_bytes
        if mode == "prefill_blocks":
            fits = (config.heads, config.head_dim, pooled.itemsize) == (4, 128, 2)
            producer = "mpp" if fits and self._tensor_units else "mlx"
            budget = budgets.prefill_score_workspace_bytes
        planes = config.heads + 1 if producer == "mlx" else 1
        chunk = min(rows, max(1, budget // (4 * blocks * planes)))
        if mode == "prefill_blocks" and _PREFILL_ROW_STEP <= chunk < rows:
            chunk -= chunk % _PREFILL_ROW_STEP
        return GraphKey(
            source="qk_rows" if supplied else "hidden",
            mode=mode,
            input_shape=x.shape,
            input_dtype=str(x.dtype),
            raw_shape=raw.shape,
            raw_dtype=str(raw.dtype),
            pooled_shape=pooled.shape,
            pooled_dtype=str(pooled.dtype),
            n_heads=config.heads,
            kv_heads=1,
            head_dim=config.head_dim,
            block_topk=config.topk,
            compress_ratio=config.ratio,
            dense_output_tokens=(blocks + 1) * config.ratio if mode == "dense_mask" else 0,
            prefill_score_producer=producer,
            selector_chunk_rows=0 if mode == "update_only" else chunk,
        )


def _same(a: object, b: object) -> bool:
    return a is b if isinstance(a, mx.array) or isinstance(b, mx.array) else a == b
