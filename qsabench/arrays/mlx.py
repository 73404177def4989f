"""The adapter for MLX."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, cast

import ml_dtypes
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from qsabench.arrays.library import GPU_CACHE_BYTES, POISON, Array, Library, OnOutputs, Setting
from qsabench.arrays.mlx_compile import compiles
from qsabench.arrays.mlx_config import WatchedConfig
from qsabench.arrays.mlx_order import InOrder, waiting_operations
from qsabench.arrays.mlx_streams import OwnStreams, many_streams_made

# A float32 sum stops growing at 2**24 terms, so the device adds short rows and the host adds those.
_ROW = 256
# On CUDA, MLX sorts each row in its own place along a side of the grid that has no more than these.
_MOST_SORTED_ROWS = 2**16 - 1
_FIRST_DEVICE = mx.default_device()
# MLX 0.32.4 has no `config`.
_CONFIG = WatchedConfig(mx.config) if hasattr(mx, "config") else None


class MlxArrays(Library):
    xp = mx
    array_type = mx.array
    native_readers = ("load", "import_function")
    _traced: OwnStreams | None = None

    def is_dtype(self, value: object) -> bool:
        return isinstance(value, mx.Dtype)

    def is_on_gpu(self, array: Array) -> bool:
        return mx.default_device().type != mx.DeviceType.cpu and array.dtype != mx.float64

    def working_on(self, array: Array) -> AbstractContextManager[object]:
        # A GPU stream refuses even to slice float64.
        return mx.stream(mx.cpu) if array.dtype == mx.float64 else nullcontext()

    def submitter(self, example: Sequence[Array]) -> OnOutputs:
        return mx.async_eval

    def queue(self, example: Sequence[Array]) -> OnOutputs:
        # A CPU stream and a CUDA stream run their work in order by themselves.
        return InOrder() if self.is_on_gpu(example[0]) and mx.metal.is_available() else mx.async_eval

    def waiter(self, example: Sequence[Array]) -> OnOutputs:
        return _wait

    def seed(self, seed: int) -> None:
        mx.random.seed(seed)

    def generator_state(self) -> Callable[[], object]:
        # A seed is the two halves of the key.
        high, low = self.generator_mark()
        return partial(mx.random.seed, high << 32 | low)

    def generator_mark(self) -> list[int]:
        return list(cast(Any, mx.random).state[0].tolist())

    def unstarted_work(self, array: Array) -> dict[str, str]:
        return waiting_operations(array)

    @contextmanager
    def traced(self) -> Iterator[None]:
        self._traced = OwnStreams() if mx.default_device().type != mx.DeviceType.cpu else None
        try:
            with self._traced.in_use() if self._traced else nullcontext():
                yield
        finally:
            self._traced = None

    def kept_apart(self, owner: object, call: Callable[[int], Any]) -> Callable[[int], Any]:
        return self._traced.moved(owner, call) if self._traced else call

    def is_worn(self) -> bool:
        return many_streams_made()

    def tiny_call(self, example: Array) -> Callable[[], Array]:
        ones = mx.contiguous(mx.ones(16))
        return lambda: mx.abs(ones)

    def settings(self) -> dict[str, Setting]:
        settings: dict[str, Setting] = {
            "mx.set_default_device": (mx.default_device, mx.set_default_device),
            "mx.disable_compile": (compiles, lambda on: mx.enable_compile() if on else mx.disable_compile()),
            "mx.set_memory_limit": (mx.get_memory_limit, mx.set_memory_limit),
            "mx.set_cache_limit": (partial(_limit, mx.set_cache_limit), mx.set_cache_limit),
            "mx.set_wired_limit": (partial(_limit, mx.set_wired_limit), mx.set_wired_limit),
        }
        for device in (_FIRST_DEVICE, mx.Device(mx.cpu)):
            name = f"mx.set_default_stream ({device.type.name})"
            settings[name] = partial(mx.default_stream, device), mx.set_default_stream
        if _CONFIG:
            settings["mx.config"] = _CONFIG.changes, _CONFIG.set_changes
        return settings

    def read(self, array: Array) -> NDArray[Any]:
        if array.dtype == mx.bfloat16:
            return np.asarray(np.asarray(array.view(mx.uint16)).view(ml_dtypes.bfloat16))
        return np.asarray(array)

    def like(self, array: Array, values: NDArray[Any]) -> Array:
        return mx.array(values, array.dtype)

    def plain(self, array: Array) -> Array:
        with self.working_on(array):
            return array if type(array) is mx.array else mx.stop_gradient(array)

    def statistics_saved(self, value: object) -> Callable[[], object] | None:
        nn = sys.modules.get("mlx.nn")
        if not (nn and issubclass(type(value), nn.Module)):
            return None
        # A module keeps them as frozen parameters, and a call replaces them.
        module = cast(Any, value)
        return partial(dict.update, module, {key: module[key] for key in module._no_grad if key in module})

    def pulled_back(
        self, fn: Callable[..., list[Array]], arrays: Sequence[Array], upstream: Callable[[Array], Array]
    ) -> Sequence[Array]:
        return mx.vjp(fn, list(arrays), list(map(upstream, fn(*arrays))))[1]

    def copy(self, array: Array) -> Array:
        # Assignment gives an array another buffer, so a second handle on the present one is enough.
        return copy.copy(array)

    def are_views(self, outputs: Sequence[Array], inputs: Sequence[Array], peak_bytes: int | None) -> bool:
        # MLX shows an array's address only to a reader on the host, but computing one takes its bytes.
        return peak_bytes is not None and all(peak_bytes < output.nbytes for output in outputs)

    def duplicate(self, array: Array) -> Array:
        # Unlike a copy, a product keeps a transposed layout.
        with self.working_on(array):
            return array * mx.array(1, array.dtype)

    def unshare(self, array: Array) -> None:
        with self.working_on(array):
            array[...] = self.duplicate(array)

    def poisoned_like(self, array: Array) -> Array:
        # Two axes, because one cannot reach 2**31 elements.
        return mx.contiguous(mx.full((array.itemsize, array.size), POISON, mx.uint8))

    def release_cache(self) -> None:
        mx.synchronize()
        mx.clear_cache()

    def hold_up(self, example: Array) -> None:
        if not self.is_on_gpu(example):
            with self.working_on(example):
                self.submitter([example])(mx.broadcast_to(mx.array(1.0), (2**19,)).sum())

    def peak_memory(self, call: Callable[[], object], example: Sequence[Array]) -> int:
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        call()
        return max(0, mx.get_peak_memory() - before)

    def evict(self, example: Array) -> None:
        _wait(_large_buffer().max())
        mx.synchronize()

    def check_device(self) -> None:
        if int(mx.arange(16).sum()) != 120:
            raise RuntimeError("The device gives wrong answers.")

    def computes_on(self, arrays: Sequence[Array]) -> bool:
        # Reading an array from the host would move it to slower, managed memory on CUDA.
        return all(self.is_on_gpu(each) and each.dtype != mx.complex64 for each in arrays)

    @property
    def widest_float(self) -> Any:
        return mx.float32

    def sort(self, array: Array) -> Array:
        rows = array.reshape(-1, array.shape[-1])
        parts = mx.split(rows, list(range(_MOST_SORTED_ROWS, len(rows), _MOST_SORTED_ROWS)))
        return mx.concatenate([mx.sort(part, axis=-1) for part in parts]).reshape(array.shape)

    def first_highest(self, values: Array) -> int:
        # MLX gives an argmax one thread group, however long it is.
        rows = mx.pad(values, (0, -values.size % _ROW), mode="edge").reshape(-1, _ROW)
        row = mx.argmax(rows.max(axis=1))
        return int(row * _ROW + mx.argmax(rows[row]))

    def total(self, values: Array) -> float:
        rows = mx.pad(values, (0, -values.size % _ROW)).reshape(-1, _ROW).sum(axis=1)
        return float(np.asarray(rows, np.float64).sum())


def _wait(arrays: Any) -> None:
    # `synchronize` is the steadier wait, but covers one stream. `eval` covers the others.
    mx.synchronize()
    mx.eval(arrays)


def _limit(change: Callable[[int], int]) -> int:
    """These can only be read by setting them."""
    change(previous := change(0))
    return previous


@cache
def _large_buffer() -> mx.array:
    buffer = mx.arange(GPU_CACHE_BYTES // 4, dtype=mx.uint32)
    mx.eval(buffer)
    return buffer
