"""One view of the arrays of every library. Nothing outside this package asks which library it has."""

import pkgutil
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from qsabench.arrays.library import Array as Array
from qsabench.arrays.library import Library as Library

if TYPE_CHECKING:
    import mlx.core as mx

# Each library's module, and its adapter. An adapter is loaded only once something else has imported the
# library. Where a function returns arrays of several, the first one here counts its memory.
LIBRARIES = {
    "mlx.core": "qsabench.arrays.mlx:MlxArrays",
    "torch": "qsabench.arrays.torch:TorchArrays",
    "jax": "qsabench.arrays.jax:JaxArrays",
    "cupy": "qsabench.arrays.cupy:CupyArrays",
    "numpy": "qsabench.arrays.numpy:NumpyArrays",
}
# Defaults for a worker's environment, which a library reads before its adapter is loaded. JAX would take
# 75% of the GPU's memory, and starve the other libraries and a gate's second worker.
WORKER_VARIABLES = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


@cache
def adapter(module: str) -> Library:
    library: Library = pkgutil.resolve_name(LIBRARIES[module])()
    return library


def loaded() -> list[Library]:
    """The adapters of the libraries that this process has imported."""
    return [adapter(module) for module in LIBRARIES if sys.modules.get(module)]


@lru_cache(maxsize=1024)
def _library_of_type(kind: Any) -> Library | None:
    return next((library for library in loaded() if issubclass(kind, library.array_type)), None)


def is_array(value: Any) -> bool:
    return _library_of_type(cast(Any, type(value))) is not None


def library_of(array: Array) -> Library:
    library = _library_of_type(cast(Any, type(array)))
    assert library, f"{type(array).__name__} is no array"
    return library


def bytes_of(arrays: Iterable[Array]) -> int:
    """Also for arrays that no walk has unpacked, such as those that a function holds."""
    return sum(library_of(array).bytes_of(array) for array in arrays)


def by_library(values: Iterable[Any]) -> dict[Library, list[Array]]:
    """The arrays among `values`, in the order of `LIBRARIES`."""
    arrays = list(filter(is_array, values))
    groups = {library: [each for each in arrays if library_of(each) is library] for library in loaded()}
    return {library: group for library, group in groups.items() if group}


def contents(value: object) -> Mapping[Any, Any] | None:
    """What a library's own container holds, by name. None for any other value."""
    found = (library.contents(value) for library in loaded())
    return next((each for each in found if each is not None), None)


def is_dtype(value: object) -> bool:
    return any(library.is_dtype(value) for library in loaded())


def constant_name(value: object) -> str | None:
    """How a library's own constant, such as a dtype, stands in a trial's id."""
    return next(filter(None, (library.constant_name(value) for library in loaded())), None)


def dtype_like(example: object, name: str) -> Any:
    """The dtype called `name` in the library whose dtype `example` is. None if there is none."""
    found = (getattr(library.xp, name, None) for library in loaded() if library.is_dtype(example))
    return next(filter(is_dtype, found), None)


def dtype_name(array: Array) -> str:
    return library_of(array).dtype_name(array)


def is_float(array: Array) -> bool:
    name = dtype_name(array)
    return "float" in name or "complex" in name


def on_gpu(values: Iterable[Any]) -> list[Array]:
    return [value for value in values if is_array(value) and library_of(value).is_on_gpu(value)]


def at_work(outputs: Iterable[Any], inputs: Iterable[Any]) -> list[Array]:
    """The arrays that show which devices a call works on: its outputs, and some of its inputs on a GPU.

    A lazy library computes only what is returned. A call that returns arrays on a GPU is taken to leave
    other libraries' inputs to the other side.
    """
    arrays = list(filter(is_array, outputs))
    used = by_library(on_gpu(arrays))
    for library, given in by_library(on_gpu(inputs)).items():
        if (library in used or not used) and not library.submitter(given):
            arrays += given
    return arrays


def without_traces(fn: Callable[..., Any], inputs: Iterable[Any]) -> Callable[..., Any]:
    """`fn`, such that no call sees what an earlier one left on the arrays among `inputs`."""
    for library, arrays in by_library(inputs).items():
        fn = library.without_traces(fn, arrays)
    return fn


def finish(values: Iterable[Any]) -> None:
    """Wait until the arrays among `values` are computed."""
    for library, arrays in by_library(values).items():
        for step in (library.submitter(arrays), library.waiter(arrays)):
            if step:
                step(arrays)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    for library in loaded():
        library.seed(seed)


def has_drawn_since(seed: int) -> bool:
    """Whether a global generator was used since `seed_generators(seed)`. They are left in any state."""

    def marks() -> list[object]:
        return [random.getstate(), *(library.generator_mark() for library in loaded())]

    now = marks()
    seed_generators(seed)
    return marks() != now


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back after the block."""
    own, restores = random.getstate(), [library.generator_state() for library in loaded()]
    try:
        yield
    finally:
        random.setstate(own)
        for restore in restores:
            restore()


def snapshot(array: Array) -> Array:
    return library_of(array).copy(array)


def share_memory(first: Any, second: Any) -> bool:
    """Whether both are arrays, and writing to one can change the other."""
    same_library = is_array(first) and is_array(second) and library_of(first) is library_of(second)
    return same_library and library_of(first).share_memory(first, second)


def to_numpy(array: Array) -> NDArray[Any]:
    """The values on the host, exactly. Floats that NumPy lacks become float32."""
    values = library_of(array).read(array)
    if values.dtype.type.__module__.startswith("ml_dtypes"):
        return values.astype(np.int8 if "int" in values.dtype.name else np.float32)
    return values


def converted(values: Array, example: Array) -> Array:
    """`values` in the library, the dtype and the device of `example`."""
    library = library_of(example)
    if library_of(values) is library and library.computes_on([values, example]):
        return library.cast(values, example.dtype)
    return library.like(example, to_numpy(values))


def to_mlx(array: Array) -> "mx.array":
    """A row-major MLX array of the same dtype, except that float64 becomes float32."""
    import mlx.core as mx

    if isinstance(array, mx.array):
        return array.astype(mx.float32, stream=mx.cpu) if array.dtype == mx.float64 else array
    if dtype_name(array) == "bfloat16":
        return mx.array(np.asarray(library_of(array).read(array), order="C").view(np.uint16)).view(
            mx.bfloat16
        )
    return mx.array(np.asarray(to_numpy(array), order="C"))
