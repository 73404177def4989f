"""The adapter for JAX."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from qsabench.arrays.library import (
    GPU_CACHE_BYTES,
    POISON,
    Array,
    Library,
    OnOutputs,
    Setting,
    Unopened,
)


class JaxArrays(Library):
    """Arrays are compared on the host: on the device, each step would be compiled for each shape."""

    xp = jnp
    array_type = jax.Array

    def is_dtype(self, value: object) -> bool:
        return isinstance(value, type(jnp.float32))

    def constant_name(self, value: object) -> str | None:
        return jnp.dtype(value).name if self.is_dtype(value) else None

    @property
    def widest_float(self) -> Any:
        return jax.dtypes.canonicalize_dtype(float)

    def is_on_gpu(self, array: Array) -> bool:
        return bool(_device(array).platform != "cpu")

    def waiter(self, example: Sequence[Array]) -> OnOutputs:
        return _wait

    def tiny_call(self, example: Array) -> Callable[[], Array]:
        return partial(jnp.abs, jnp.ones(16, device=_device(example)))

    def settings(self) -> dict[str, Setting]:
        return {
            name: (partial(_option, name), partial(jax.config.update, name)) for name in jax.config.values
        }

    def overwrite(self, array: Array, values: Array) -> None:
        # JAX has no public way to change an array. This points it at another buffer, as assignment does in
        # MLX, and revives a donated one. A JAX without the method raises, and its arrays count as read-only.
        array._replace_with(values.copy())

    def can_lay_out(self, array: Array) -> bool:
        return False

    def pulled_back(
        self, fn: Callable[..., list[Array]], arrays: Sequence[Array], upstream: Callable[[Array], Array]
    ) -> Sequence[Array]:
        outputs, pull = jax.vjp(fn, *arrays)
        return list(pull(list(map(upstream, outputs))))

    def unpacked(self, array: Array) -> Any:
        if array.is_deleted():
            return Unopened("DeletedArray")
        return jax.random.key_data(array) if jnp.issubdtype(array.dtype, jax.dtypes.prng_key) else None

    def contents(self, value: object) -> Mapping[Any, Any] | None:
        children, _ = jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
        if children and children[0][1] is value:
            return None
        return {getattr(path[0], "name", index): child for index, (path, child) in enumerate(children)}

    def poisoned_like(self, array: Array) -> Array:
        return jnp.full(array.nbytes, POISON, jnp.uint8, device=_device(array))

    def evict(self, example: Array) -> None:
        _large_buffer(_device(example)).max().block_until_ready()


def _option(name: str) -> object:
    return jax.config.values[name]


def _wait(outputs: Any) -> None:
    for each in outputs if isinstance(outputs, list) else [outputs]:
        if isinstance(each, jax.Array):
            each.block_until_ready()


def _device(array: Array) -> Any:
    return min(array.sharding.device_set, key=lambda device: device.id)


@cache
def _large_buffer(device: Any) -> Any:
    return jnp.arange(GPU_CACHE_BYTES // 4, dtype=jnp.int32, device=device)
