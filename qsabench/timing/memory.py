"""The most memory that one call holds at a time, beyond what was live before it."""

import sys
import tracemalloc
from collections.abc import Callable, Collection
from typing import Any

import mlx.core as mx

from qsabench.arrays import is_torch


def with_peak_memory(call: Callable[[], Any], example: Collection[Any]) -> tuple[Any, int | None]:
    """`call`'s outputs, and its peak in bytes as counted by the framework of the `example` outputs."""
    if any(isinstance(leaf, mx.array) for leaf in example):
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        return call(), max(0, mx.get_peak_memory() - before)
    if tensors := [leaf for leaf in example if is_torch(leaf)]:
        if not any(tensor.is_cuda for tensor in tensors):
            return call(), None
        cuda = sys.modules["torch"].cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        return call(), cuda.max_memory_allocated() - before
    if tracemalloc.is_tracing():
        return call(), None
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
