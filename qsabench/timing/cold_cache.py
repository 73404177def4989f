"""Pushing a benchmark's data out of the caches, by reading something larger."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from qsabench.machine.backend import active_backend

# Over twice the last-level cache of any current GPU, Apple's system-level cache included.
_DEVICE_BYTES = 256 * 2**20
_HOST_BYTES = (64 * 2**20, 512 * 2**20)


def evictor(on_gpu: bool) -> Callable[[], object]:
    """A function that empties the caches. It reads, because written lines would be flushed in the sample."""
    if on_gpu and active_backend() != "cpu":
        return _read_device_buffer
    return _host_buffer().max


def _read_device_buffer() -> None:
    mx.eval(_device_buffer().max())
    mx.synchronize()


@cache
def _device_buffer() -> mx.array:
    buffer = mx.arange(_DEVICE_BYTES // 4, dtype=mx.uint32)
    mx.eval(buffer)
    return buffer


@cache
def _host_buffer() -> NDArray[np.uint64]:
    sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    largest = max((int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=_DEVICE_BYTES // 2)
    least, most = _HOST_BYTES
    return np.arange(min(max(2 * largest, least), most) // 8, dtype=np.uint64)
