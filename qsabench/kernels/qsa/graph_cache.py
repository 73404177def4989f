"""The compiled graphs of a `CompiledIndexer`, one for each key, and a report on their use."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa.routing import Lane

Mode = Literal["blocks", "prefill_blocks", "dense_mask", "row_tokens", "update_only"]
Graph = Callable[..., list[mx.array]]

LANES: dict[Mode, Lane] = {
    "blocks": "flash",
    "prefill_blocks": "flash_prefill",
    "dense_mask": "dense",
    "row_tokens": "gather_rows",
    "update_only": "none",
}
SMALLEST_CAPACITY = 256


@dataclass(frozen=True, kw_only=True)
class Budgets:
    """The bytes of scores that a call may hold at once. Mode `prefill_blocks` has its own limit."""

    selector_scratch_bytes: int = 32 * 2**20
    prefill_score_workspace_bytes: int = 128 * 2**20


@dataclass(frozen=True, kw_only=True)
class GraphKey:
    """All that a graph depends on. The position is one of its inputs, so it is not here."""

    source: Literal["hidden", "qk_rows"]
    mode: Mode
    input_shape: tuple[int, ...]
    input_dtype: str
    raw_shape: tuple[int, ...]
    raw_dtype: str
    pooled_shape: tuple[int, ...]
    pooled_dtype: str
    n_heads: int
    kv_heads: int
    head_dim: int
    block_topk: int
    compress_ratio: int
    dense_output_tokens: int
    prefill_score_producer: Literal["none", "mpp", "mlx"]
    selector_chunk_rows: int

    @property
    def bucket(self) -> str:
        return f"raw{self.raw_shape[1]}:pool{self.pooled_shape[1]}:out{self.dense_output_tokens}"

    @property
    def label(self) -> str:
        return (
            f"{self.source}:{self.mode}:s{self.input_shape[1]}:{self.bucket}"
            f":score{self.prefill_score_producer}:chunk{self.selector_chunk_rows}"
            f":{self.input_dtype}/{self.pooled_dtype}"
        )

    @property
    def dispatches(self) -> int:
        return ceil_div(self.input_shape[1], self.selector_chunk_rows) if self.selector_chunk_rows else 0


@dataclass(eq=False)
class GraphCache:
    """The graphs for one set of weights. Its budgets are fixed, since they shape the graphs."""

    budgets: Budgets
    amplitude: float
    _graphs: dict[GraphKey, Graph] = field(default_factory=dict)
    _calls: Counter[GraphKey] = field(default_factory=Counter)
    _capacities: tuple[int, int] | None = None
    _transitions: int = 0

    def run(self, key: GraphKey, function: Graph, *arrays: mx.array) -> list[mx.array]:
        """Call the graph of `key`, which is compiled from `function` on its first use."""
        graph = self._graphs.get(key) or mx.compile(function)
        outputs = graph(*arrays)
        self._graphs[key] = graph
        capacities = (key.raw_shape[1], key.pooled_shape[1])
        self._transitions += self._capacities not in (None, capacities)
        self._capacities = capacities
        self._calls[key] += 1
        return outputs

    def report(self) -> dict[str, Any]:
        """The counters since this cache was made, ready for JSON."""
        calls, keys = self._calls, sorted(self._graphs, key=lambda key: key.label)

        def count(attribute: str, value: str) -> int:
            return sum(number for key, number in calls.items() if getattr(key, attribute) == value)

        return {
            "calls": calls.total(),
            "compiled_calls": calls.total(),
            "hidden_calls": count("source", "hidden"),
            "qk_rows_calls": count("source", "qk_rows"),
            "traces": len(keys),
            "selector_dispatches": sum(key.dispatches * number for key, number in calls.items()),
            "capacity_transitions": self._transitions,
            "prefill_score_producers": {
                name: count("prefill_score_producer", name) for name in ("mpp", "mlx")
            },
            "modes": {mode: count("mode", mode) for mode in LANES},
            "buckets": {key.bucket: count("bucket", key.bucket) for key in keys},
            "entry_count": len(keys),
            "compiled_keys": [_described(key) for key in keys],
            "require_bucketed_backing": True,
            "minimum_raw_capacity": SMALLEST_CAPACITY,
            "minimum_pooled_capacity": SMALLEST_CAPACITY,
            **asdict(self.budgets),
            "rope_attention_scaling": self.amplitude,
        }


def _described(key: GraphKey) -> dict[str, Any]:
    fields = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(key).items()}
    return fields | {"label": key.label}
