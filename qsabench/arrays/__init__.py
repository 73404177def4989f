"""One view of MLX, NumPy and torch arrays. torch is never imported: without it there are no tensors."""

import sys
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

# An mx.array, a NumPy array or a torch tensor.
Array = Any


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, mx.array | np.ndarray) or is_torch(value)


def dtype_name(array: Array) -> str:
    """The same name in every framework, such as "bfloat16"."""
    if isinstance(array, np.ndarray):
        if array.dtype.metadata and "widened" in array.dtype.metadata:
            return str(array.dtype.metadata["widened"])
        # NumPy has no bfloat16, and loads one that was saved through it as two raw bytes.
        return "bfloat16" if array.dtype == np.dtype("V2") else str(array.dtype.name)
    return str(array.dtype).rpartition(".")[2]


def is_float(array: Array) -> bool:
    return "float" in dtype_name(array) or "complex" in dtype_name(array)


def to_numpy(array: Array) -> NDArray[Any]:
    """The values on the host, exactly. Floats that NumPy lacks become float32."""
    name = dtype_name(array)
    lacking = name == "bfloat16" or name.startswith("float8")
    if isinstance(array, mx.array):
        return np.asarray(array.astype(mx.float32) if lacking else array)
    if is_torch(array):
        tensor = array.detach().cpu().resolve_conj()
        return np.asarray((tensor.float() if lacking else tensor).numpy())
    if name == "bfloat16" and array.itemsize == 2:
        return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.asarray(array, np.float32 if lacking else array.dtype.newbyteorder("="))


def labelled(values: NDArray[Any], name: str) -> NDArray[Any]:
    """The result of `to_numpy`, under the dtype name that the array had before."""
    return values.view(np.dtype(values.dtype, metadata={"widened": name}))


def to_mlx(array: Array) -> mx.array:
    """A row-major MLX array of the same dtype, except that float64 becomes float32."""
    if isinstance(array, mx.array):
        return array.astype(mx.float32, stream=mx.cpu) if array.dtype == mx.float64 else array
    if dtype_name(array) != "bfloat16":
        return mx.array(np.asarray(to_numpy(array), order="C"))
    if is_torch(array):
        array = array.detach().cpu().view(sys.modules["torch"].int16).numpy()
    return mx.array(np.asarray(array.view(np.uint16), order="C")).view(mx.bfloat16)
