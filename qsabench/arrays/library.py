"""What qsabench needs from an array library, as a few small protocols.

Each part of the harness asks for only the one that it uses. The defaults suit an eager library that works
like NumPy.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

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


@dataclass(frozen=True)
class Unopened:
    """Stands for a value that cannot be looked into, such as a native object. `kind` is its type."""

    kind: str


class Gradient(NamedTuple):
    """What a backward pass sent to an input, and whether it was left there as `.grad`."""

    values: Array
    is_left: bool


class Storage(Protocol):
    """Telling what an array is, and reading, copying and overwriting it.

    `xp` is the library's NumPy-like module, and `array_type` the class of its arrays.
    """

    xp: Any
    array_type: type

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

    def contents(self, value: object) -> Mapping[Any, Any] | None:
        """What `value` holds, by name, if it is a container of this library's own."""
        return None

    def plain(self, array: Array) -> Array | None:
        """The memory of `array`, past any subclass that computes when it is read. None if it has none."""
        return array

    def unpacked(self, array: Array) -> Any:
        """For an array that is no plain block of numbers, such as a sparse one, what stands for it."""
        return None

    def bytes_of(self, array: Array) -> int:
        return int(array.nbytes)

    def read(self, array: Array) -> NDArray[Any]:
        """The values on the host, in their own dtype, which may be one of ml_dtypes."""
        return np.asarray(array)

    def like(self, array: Array, values: NDArray[Any]) -> Array:
        """`values` in the dtype of `array`, and on its device."""
        return self.xp.asarray(values).astype(array.dtype)

    def copy(self, array: Array) -> Array:
        """The array as it is now, which later writes to it do not change."""
        return array.copy()

    def duplicate(self, array: Array) -> Array:
        """The same values in other memory, and if possible in the same layout."""
        return self.copy(array)

    def overwrite(self, array: Array, values: Array) -> None:
        """Write in place. Raises `ValueError`, `TypeError` or `RuntimeError` where that cannot be done."""
        array[...] = values

    def can_lay_out(self, array: Array) -> bool:
        """Whether a view with other strides can stand in for `array`."""
        return True


class Memory(Protocol):
    """Which arrays share buffers, and what the allocator holds."""

    def share_memory(self, first: Array, second: Array) -> bool:
        """Whether writing to one array can change the other."""
        return first is second

    def are_views(self, outputs: Sequence[Array], inputs: Sequence[Array], peak_bytes: int | None) -> bool:
        """Whether the `outputs` of a call that took `peak_bytes` lie in memory that it did not write."""
        return all(any(self.share_memory(output, array) for array in inputs) for output in outputs)

    def unshare(self, array: Array) -> None:
        """Give `array` a buffer of its own now, if its first write would otherwise have to."""
        return

    def poisoned_like(self, array: Array) -> Array:
        """A new buffer of the same size and on the same device, in which every byte is `POISON`."""
        return np.full(array.nbytes, POISON, np.uint8)

    def release_cache(self) -> None:
        """Give back the freed buffers that the allocator keeps."""
        return

    def peak_memory(self, call: Callable[[], object], example: Sequence[Array]) -> int | None:
        """The most bytes that `call` holds at a time, beyond what was live before it, where that is known."""
        return None

    def evict(self, example: Array) -> None:
        """Empty the caches of the GPU that `example` is on, by reading `GPU_CACHE_BYTES`."""
        return


class Execution(Storage, Protocol):
    """Starting work and waiting for it, as a clock does."""

    def submitter(self, example: Sequence[Array]) -> OnOutputs | None:
        """For a lazy library, a function that starts the work behind outputs like `example`, and returns."""
        return None

    def queue(self, example: Sequence[Array]) -> OnOutputs | None:
        """A `submitter` under which the work of one use runs after that of the use before."""
        return self.submitter(example)

    def waiter(self, example: Sequence[Array]) -> OnOutputs | None:
        """A function that waits for outputs like `example`, if they need waiting for. The clock spans it."""
        return None

    def unstarted_work(self, array: Array) -> Mapping[str, str]:
        """The names of the operations behind a lazy array that were not even started, by their identities."""
        return {}

    def traced(self) -> AbstractContextManager[object]:
        """A block for work that runs while the device clock traces the GPU."""
        return nullcontext()

    def kept_apart(self, owner: object, call: Callable[[int], Any]) -> Callable[[int], Any]:
        """`call`, such that inside `traced` it shares nothing that the tracer minds with another `owner`."""
        return call

    def is_worn(self) -> bool:
        """Whether timing has left behind so much that a new process should take over."""
        return False

    def tiny_call(self, example: Array) -> Callable[[], Array]:
        """The smallest real piece of work on the device of `example`."""
        ones = self.like(example, np.ones(16))
        return lambda: ones * ones

    def hold_up(self, example: Array) -> None:
        """Queue a moment's work, if the next calls might otherwise each end before another begins."""
        return


class Process(Protocol):
    """What the library keeps for the whole process.

    `native_readers` are its functions that open a file in native code, where Python does not see it.
    """

    native_readers: tuple[str, ...] = ()

    def seed(self, seed: int) -> None:
        """Seed the library's global generators."""
        return

    def generator_state(self) -> Callable[[], object]:
        """A function that puts the global generators back as they are now."""
        return lambda: None

    def generator_mark(self) -> object:
        """A value that is another one once a global generator has been drawn from. Taking it may draw."""
        return None

    def settings(self) -> dict[str, Setting]:
        """What a benchmark may change for the whole process, by name, in the order to put it back."""
        return {}

    def forget_compiled(self) -> None:
        """Drop compiled code, if what was compiled earlier affects how the next function is compiled."""
        return

    def compiling_nothing(self) -> AbstractContextManager[object]:
        """A block whose calls do not change what a compiled function runs afterwards."""
        return nullcontext()

    def asserts_on(self, array: Array) -> bool:
        """Whether a value out of range in `array` may trip an assertion in a GPU kernel."""
        return False

    def check_device(self) -> None:
        """Raise if the device is broken. A CUDA fault sticks to the process, and fails all later work."""
        return


class Autograd(Protocol):
    """Backward passes, and what else training leaves behind."""

    def asks_for_gradient(self, array: Array) -> bool:
        return False

    def has_history(self, array: Array) -> bool:
        """Whether `array` holds a forward pass, for a backward pass to come."""
        return False

    def gradient(self, array: Array) -> Array | None:
        """What a backward pass has left on `array`."""
        return None

    def without_traces(self, fn: Callable[..., Any], inputs: Sequence[Array]) -> Callable[..., Any]:
        """`fn`, undoing what a call leaves on `inputs` besides their values. The clock spans it."""
        return fn

    def statistics_saved(self, value: object) -> Callable[[], object] | None:
        """If `value` is a module, a function that puts back what calls update, such as running means."""
        return None

    def watching_gradients(self, inputs: Sequence[Array]) -> AbstractContextManager[Mapping[int, Gradient]]:
        """A block that notes the gradients which reach `inputs`, by their ids."""
        return nullcontext({})

    def pulled_back(
        self,
        fn: Callable[..., list[Array]],
        arrays: Sequence[Array],
        upstream: Callable[[Array], Array],
    ) -> Sequence[Array]:
        """The gradients of `arrays`, when each output of `fn(*arrays)` gets its `upstream` gradient."""
        raise TypeError("This library has no gradients.")


class Arithmetic(Storage, Protocol):
    """Comparing and hashing arrays on their GPU. Without it, they are read into NumPy."""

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

    def first_highest(self, values: Array) -> int:
        """The index of the highest value in a flat array."""
        return int(self.xp.argmax(values))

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


class Library(Execution, Arithmetic, Memory, Process, Autograd):
    """An adapter. It overrides what its library does otherwise than NumPy."""
