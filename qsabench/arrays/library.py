"""What qsabench needs from an array library. The defaults suit an eager library that works like NumPy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

# An array of any library that has an adapter.
Array = Any
# Takes one call's output arrays, of any libraries: one array alone, or a list.
OnOutputs = Callable[[Any], object]
# A process-wide setting: the function that reads it, and the one that sets it, if it can be put back.
Setting = tuple[Callable[[], Any], Callable[[Any], object] | None]

# All bits set is NaN in every float format, and -1 or the largest value in an integer.
POISON = 0xFF
# More than twice the last-level cache of any current GPU, Apple's system-level cache included.
GPU_CACHE_BYTES = 256 * 2**20


def without_ml_dtypes(values: NDArray[Any]) -> NDArray[Any]:
    """`values` as `Library.read` gives them, if their dtype is one that ml_dtypes adds to NumPy."""
    if not values.dtype.type.__module__.startswith("ml_dtypes"):
        return values
    if values.dtype.name == "bfloat16":
        return values.view("V2")
    return values.astype(np.int8 if "int" in values.dtype.name else np.float32)


class Library:
    """An adapter. `xp` is the library's NumPy-like module, and `array_type` the class of its arrays."""

    xp: Any
    array_type: type
    # The functions of `xp` that open a file in native code, where Python does not see it.
    native_readers: tuple[str, ...] = ()
    # Otherwise a write gives the array another buffer, unless nothing else holds the old one.
    writes_in_place = True

    def dtype_name(self, array: Array) -> str:
        """The same name in every library, such as "bfloat16"."""
        return str(array.dtype).rpartition(".")[2]

    def is_dtype(self, value: object) -> bool:
        return False

    def constant_name(self, value: object) -> str | None:
        return str(value).rpartition(".")[2] if self.is_dtype(value) else None

    def is_on_gpu(self, array: Array) -> bool:
        return False

    def working_on(self, array: Array) -> AbstractContextManager[object]:
        """A block in which operations on `array` go to a device that has its dtype."""
        return nullcontext()

    def submitter(self, example: Sequence[Array]) -> OnOutputs | None:
        """For a lazy library, a function that starts the work behind outputs like `example`, and returns."""
        return None

    def queue(self, example: Sequence[Array]) -> OnOutputs | None:
        """A `submitter` under which the work of one use runs after that of the use before."""
        return self.submitter(example)

    def waiter(self, example: Sequence[Array]) -> OnOutputs | None:
        """A function that waits for outputs like `example`, if they need waiting for. The clock spans it."""
        return None

    def seed(self, seed: int) -> None:
        """Seed the library's global generators."""

    def generator_state(self) -> Callable[[], object]:
        """A function that puts the global generators back as they are now."""
        return lambda: None

    def unstarted_work(self, array: Array) -> str:
        """Text that identifies the work behind a lazy array, if that has not even been started."""
        return ""

    def traced(self) -> AbstractContextManager[object]:
        """A block for work that runs while the device clock traces the GPU."""
        return nullcontext()

    def kept_apart(self, owner: object, call: Callable[[int], Any]) -> Callable[[int], Any]:
        """`call`, such that inside `traced` it shares nothing that the tracer minds with another `owner`."""
        return call

    def tiny_call(self, example: Array) -> Callable[[], Array]:
        """The smallest real piece of work on the device of `example`."""
        ones = self.like(example, np.ones(16))
        return lambda: ones * ones

    def settings(self) -> dict[str, Setting]:
        """What a benchmark may change for the whole process, by name, in the order to put it back."""
        return {}

    def forget_compiled(self) -> None:
        """Drop compiled code, if what was compiled earlier affects how the next function is compiled."""

    def read(self, array: Array) -> NDArray[Any]:
        """The values on the host, exactly. bfloat16 comes as two raw bytes, and 8-bit floats as float32."""
        raise NotImplementedError

    def like(self, array: Array, values: NDArray[Any]) -> Array:
        """`values` in the dtype of `array`, and on its device."""
        return self.xp.asarray(values).astype(array.dtype)

    def copy(self, array: Array) -> Array:
        """The array as it is now, which later writes to it do not change."""
        return array.copy()

    def duplicate(self, array: Array) -> Array:
        """The same values in other memory, and if possible in the same layout."""
        return self.copy(array)

    def unshare(self, array: Array) -> None:
        """Give `array` a buffer of its own now, if its first write would otherwise have to."""

    def gradient(self, array: Array) -> Array | None:
        """What a backward pass has left on `array`."""
        return None

    def can_duplicate(self, array: Array) -> bool:
        """Whether a duplicate can stand in for `array` as an input."""
        return True

    def overwrite(self, array: Array, values: Array) -> None:
        """Write in place. Raises `ValueError`, `TypeError` or `RuntimeError` where that cannot be done."""
        array[...] = values

    def share_memory(self, first: Array, second: Array) -> bool:
        """Whether writing to one array can change the other."""
        return first is second

    def are_views(
        self, outputs: Sequence[Array], inputs: Sequence[Array], call: Callable[[], object]
    ) -> bool:
        """Whether the `outputs` of `call` lie in memory that it did not write, such as that of `inputs`."""
        ours = [array for array in inputs if isinstance(array, self.array_type)]
        return all(any(self.share_memory(output, array) for array in ours) for output in outputs)

    def unpacked(self, array: Array) -> Any:
        """For an array that is no plain block of numbers, such as a sparse one, what stands for it."""
        return None

    def contents(self, value: object) -> Mapping[Any, Any] | None:
        """What `value` holds, by name, if it is a container of this library's own."""
        return None

    def without_traces(self, fn: Callable[..., Any], inputs: Sequence[Array]) -> Callable[..., Any]:
        """`fn`, undoing what a call leaves on `inputs` besides their values. The clock spans it."""
        return fn

    def poisoned_like(self, array: Array) -> Array:
        """A new buffer of the same size and on the same device, in which every byte is `POISON`."""
        return self.xp.full(array.nbytes, POISON, self.xp.uint8)

    def release_cache(self) -> None:
        """Give back the freed buffers that the allocator keeps."""

    def hold_up(self, example: Array) -> None:
        """Queue a moment's work, if the next calls might otherwise each end before another begins."""

    def peak_memory(self, call: Callable[[], object], example: Sequence[Array]) -> int | None:
        """The most bytes that `call` holds at a time, beyond what was live before it, where that is known."""
        return None

    def evict(self, example: Array) -> None:
        """Empty the caches of the GPU that `example` is on, by reading `GPU_CACHE_BYTES`."""
        raise NotImplementedError

    def check_device(self) -> None:
        """Raise if the device is broken. A CUDA fault sticks to the process, and fails all later work."""

    # The rest lets arrays be compared and hashed on their GPU. Without it, they are read into NumPy.

    def computes_on(self, arrays: Sequence[Array]) -> bool:
        return False

    @property
    def widest_float(self) -> Any:
        return self.xp.float64

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def sort(self, array: Array) -> Array:
        """Along the last axis."""
        return self.xp.sort(array, axis=-1)

    def take(self, array: Array, places: Array | NDArray[Any]) -> Array:
        """The elements at `places` along the last axis."""
        return self.xp.take_along_axis(array, self.xp.array(places), axis=-1)

    def total(self, values: Array) -> float:
        """The sum of a flat array, in the precision of float64."""
        return float(values.sum())

    def words(self, piece: Array, first: int) -> tuple[Array, Array]:
        """A flat array's bits as 32-bit words, and their positions counted from `first`."""
        xp = self.xp
        words = piece.view(xp.uint32) if piece.itemsize >= 4 else piece.astype(xp.uint32)
        return words, xp.arange(len(words), dtype=xp.uint32) + xp.array(first, dtype=xp.uint32)

    def wrapped(self, words: Array) -> Array:
        """`words` modulo 2**32."""
        return words
