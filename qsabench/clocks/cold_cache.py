"""Pushing a benchmark's data out of the caches, by reading something larger."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qsabench.arrays import library_of, on_gpu

_LEAST_BYTES, _USUAL_BYTES, _MOST_BYTES = 64 * 2**20, 256 * 2**20, 512 * 2**20


def evictor(outputs: Iterable[Any]) -> Callable[[], object]:
    """A function that empties the caches where `outputs` are computed.

    It only reads. Lines that it had written would be flushed during the sample.
    """
    if arrays := on_gpu(outputs):
        return partial(library_of(arrays[0]).evict, arrays[0])
    return _host_buffer().max


@cache
def _host_buffer() -> NDArray[np.uint64]:
    sizes = [path.read_text().strip() for path in Path("/sys/devices/system/cpu/cpu0/cache").glob("*/size")]
    wanted = max((2 * int(size[:-1]) * 1024 for size in sizes if size.endswith("K")), default=_USUAL_BYTES)
    return np.arange(min(max(wanted, _LEAST_BYTES), _MOST_BYTES) // 8, dtype=np.uint64)
