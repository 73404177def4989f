"""The adapter for NumPy."""

import pickle
import tracemalloc
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from qsabench.arrays.library import Array, Library, Setting
from qsabench.arrays.mapped import is_view_of_file


class NumpyArrays(Library):
    xp = np
    array_type = np.ndarray

    def dtype_name(self, array: Array) -> str:
        return str(_dtype_of(array).name)

    def is_dtype(self, value: object) -> bool:
        return isinstance(value, np.dtype)

    def seed(self, seed: int) -> None:
        np.random.seed(seed)

    def generator_state(self) -> Callable[[], object]:
        return partial(np.random.set_state, np.random.get_state(legacy=False))

    def generator_mark(self) -> object:
        return pickle.dumps(np.random.get_state())

    def settings(self) -> dict[str, Setting]:
        return {
            "np.seterr": (np.geterr, lambda modes: np.seterr(**modes)),
            "np.seterrcall": (np.geterrcall, np.seterrcall),
            "np.setbufsize": (np.getbufsize, np.setbufsize),
            "np.set_printoptions": (np.get_printoptions, lambda options: np.set_printoptions(**options)),
        }

    def read(self, array: Array) -> NDArray[Any]:
        values = np.asarray(array)
        return (
            values.view(_dtype_of(array))
            if values.dtype.isnative
            else values.astype(array.dtype.newbyteorder())
        )

    def like(self, array: Array, values: NDArray[Any]) -> Array:
        return values.astype(_dtype_of(array)).view(array.dtype)

    def plain(self, array: Array) -> Array:
        return (
            array
            if type(array) in (self.array_type, np.ma.MaskedArray)
            else np.ndarray.view(array, np.ndarray)
        )

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype, copy=False)

    def unpacked(self, array: Array) -> Any:
        if array.dtype.kind in "SUT":
            return array.tolist()
        # JAX gives the gradient of an integer as such an array, which has a shape and no bytes.
        return f"float0 {list(array.shape)}" if array.dtype.names == ("float0",) else None

    def copy(self, array: Array) -> Array:
        return array.copy(order="K")

    def overwrite(self, array: Array, values: Array) -> None:
        if is_view_of_file(array):
            raise ValueError("The array's memory is a file.")
        locked = array.flags.owndata and not array.flags.writeable
        if locked:
            array.flags.writeable = True
        try:
            array[...] = values
        finally:
            if locked:
                array.flags.writeable = False

    def share_memory(self, first: Array, second: Array) -> bool:
        return bool(np.may_share_memory(first, second))

    def peak_memory(self, call: Callable[[], object], example: Sequence[Array]) -> int | None:
        if tracemalloc.is_tracing():
            return None
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def _dtype_of(array: Array) -> np.dtype[Any]:
    """NumPy loads a bfloat16 array that was saved through it as two raw bytes."""
    dtype: np.dtype[Any] = array.dtype
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype
