"""A whole indexer call as a pure function of arrays, which `mx.compile` can trace once for every position."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.qsa import plain
from qsabench.kernels.qsa.graph_cache import LANES, Graph, GraphKey
from qsabench.kernels.qsa.parts import Config, Weights, queries_and_keys
from qsabench.kernels.qsa.selection import in_order, joined, lay_out


def make_graph(key: GraphKey, config: Config, template: Weights) -> Graph:
    """The graph takes the weights' arrays as inputs, so that one changed in place is never stale.

    It pools ceil(S / ratio) blocks from block `first`. It scores the whole capacity, and masks whatever lies
    past the last complete block. It returns the raw keys, the block keys, and the lane's arrays. The caller
    finishes those with `trim_layout`, because their final size depends on the position.
    """
    rows, ratio, lane = key.input_shape[1], config.ratio, LANES[key.mode]
    window = (ceil_div(rows, ratio) * ratio, config.head_dim)

    def graph(
        x: mx.array, raw: mx.array, pooled: mx.array, pos: mx.array, first: mx.array, *arrays: mx.array
    ) -> list[mx.array]:
        weights: Weights = _with_arrays(template, iter(arrays))
        queries, keys = queries_and_keys(x, key.source == "qk_rows", config, weights)
        raw = mx.slice_update(raw, keys[None], pos[None], axes=(1,))
        members = mx.slice(raw[0], (first * ratio)[None], axes=(0,), slice_size=window)
        new = plain.pool(members, weights.key_norm, weights.rotation, ratio, first)
        pooled = mx.slice_update(pooled, new[None], first[None], axes=(1,))
        if lane == "none":
            return [raw, pooled]

        queries = plain.norm_rotate(queries, weights.query_norm, weights.rotation, pos)
        step, chunks = key.selector_chunk_rows, []
        for start in range(0, rows, step):
            at = pos + start if start else pos
            scores = plain.scores(queries[start : start + step], pooled[0], at, ratio, config.tf32)
            ids, valid = in_order(lane, scores, *plain.top_blocks(scores, config.topk, at, ratio))
            chunks.append(lay_out(lane, ids, valid, pooled.shape[1], at, ratio))
        return [raw, pooled, *joined(chunks)]

    return graph


def leaves(record: Any) -> Iterator[Any]:
    """The arrays and settings in nested dataclasses, in the order of their fields."""
    if is_dataclass(record):
        for field in fields(record):
            yield from leaves(getattr(record, field.name))
    else:
        yield record


def _with_arrays(record: Any, arrays: Iterator[mx.array]) -> Any:
    if is_dataclass(record) and not isinstance(record, type):
        parts = {field.name: _with_arrays(getattr(record, field.name), arrays) for field in fields(record)}
        return replace(record, **parts)
    return next(arrays) if isinstance(record, mx.array) else record
