"""The adapter for CuPy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from qsabench.arrays.library import GPU_CACHE_BYTES, POISON, Array, Library, OnOutputs

# CuPy imports without a GPU and without cuRAND, and raises these when it first needs one.
_NO_GENERATOR = (ImportError, OSError, RuntimeError)


class CupyArrays(Library):
    xp = cupy
    array_type = cupy.ndarray

    def is_on_gpu(self, array: Array) -> bool:
        return True

    def waiter(self, example: Sequence[Array]) -> OnOutputs:
        # An array does not know which stream writes it, so the wait is for all of its device's streams.
        devices = list({array.device.id: array.device for array in example}.values())
        return lambda _: [device.synchronize() for device in devices]

    def seed(self, seed: int) -> None:
        # cuRAND's state cannot be copied, so the generator is replaced and the old one stays as it was.
        with suppress(*_NO_GENERATOR):
            cupy.random.set_random_state(cupy.random.RandomState(seed))

    def generator_state(self) -> Callable[[], object]:
        with suppress(*_NO_GENERATOR):
            return partial(cupy.random.set_random_state, cupy.random.get_random_state())
        return super().generator_state()

    def generator_mark(self) -> object:
        # cuRAND shows its state only by the next number. CuPy's own kernels count in `_rk_seed`.
        with suppress(*_NO_GENERATOR):
            return cupy.random.random().item(), getattr(cupy.random.get_random_state(), "_rk_seed", None)
        return None

    def tiny_call(self, example: Array) -> Callable[[], Array]:
        return partial(cupy.abs, cupy.ones(16, cupy.float32))

    def read(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.get())

    def like(self, array: Array, values: NDArray[Any]) -> Array:
        with _on(array.device):
            return cupy.asarray(values.astype(array.dtype))

    def copy(self, array: Array) -> Array:
        with _on(array.device):
            return array.copy(order="K")

    def overwrite(self, array: Array, values: Array) -> None:
        with _on(array.device):
            array[...] = values

    def share_memory(self, first: Array, second: Array) -> bool:
        return bool(cupy.may_share_memory(first, second))

    def poisoned_like(self, array: Array) -> Array:
        with _on(array.device):
            return cupy.full(array.nbytes, POISON, cupy.uint8)

    def release_cache(self) -> None:
        if cupy.cuda.is_available():
            cupy.get_default_memory_pool().free_all_blocks()

    def peak_memory(self, call: Callable[[], object], example: Sequence[Array]) -> int:
        with PoolPeak() as pool:
            call()
        return int(pool.peak)

    def evict(self, example: Array) -> None:
        with _on(example.device):
            _large_buffer(example.device.id).max()

    def check_device(self) -> None:
        if cupy.cuda.is_available():
            cupy.cuda.runtime.deviceSynchronize()

    def computes_on(self, arrays: Sequence[Array]) -> bool:
        # CuPy launches its kernels on the current device, wherever their operands are.
        current = cupy.cuda.runtime.getDevice()
        return all(
            array.device.id == current and (array.dtype.kind in "biuf" or array.dtype.name == "bfloat16")
            for array in arrays
        )

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype, copy=False)

    def words(self, piece: Array, first: int) -> tuple[Array, Array]:
        return super().words(cupy.ascontiguousarray(piece), first)


class PoolPeak(cupy.cuda.MemoryHook):  # type: ignore[misc]
    """The memory pool keeps no peak, but tells a hook of each block that it hands out and takes back."""

    name = "qsabench"
    held = peak = 0

    def malloc_postprocess(self, **block: int) -> None:
        self.held += block["mem_size"]
        self.peak = max(self.peak, self.held)

    def free_postprocess(self, **block: int) -> None:
        self.held -= block["mem_size"]


@contextmanager
def _on(device: Any) -> Iterator[None]:
    """Work on `device`, and finish: the next call may use a stream that does not wait for this one."""
    with cupy.cuda.Device(device.id) as current:
        yield
        current.synchronize()


@cache
def _large_buffer(device_id: int) -> Any:
    return cupy.arange(GPU_CACHE_BYTES // 4, dtype=cupy.int32)
