"""Tensor files: safetensors, .npz and folders of .npy. Headers are checked at once, data is read on use.

NumPy allocates whatever a header claims, so each of its claims is first held against the file.
"""

import io
import math
import stat
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray
from safetensors import safe_open

from qsabench.arrays import dtype_name, to_mlx
from qsabench.base.errors import InputError
from qsabench.base.files import reading, reject_placeholder

LARGEST_TENSOR_GIB = 64
LARGEST_HEADER_MIB = 16
MOST_TENSORS = 100_000
_MOST_AXES = 8
# NumPy reads as long a header as a .npy file claims, so it is given only this much.
_NPY_HEADER_BYTES = 2**14
# No deflate stream expands further, so a zip entry that claims to is damaged.
_BEST_COMPRESSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_ENCRYPTED_FLAG = 1
_SAFETENSORS_DTYPES = {
    "BF16": "bfloat16", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", "BOOL": "?", "I8": "i1",
    "I16": "<i2", "I32": "<i4", "I64": "<i8", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8",
}  # fmt: skip
_NO_PICKLES = "qsabench never unpickles, since that can run code. Save the tensors as safetensors."

Reader = Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that has not been read or generated yet."""

    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], mx.array]

    @classmethod
    def of(cls, array: mx.array) -> "LazyTensor":
        return cls(tuple(array.shape), dtype_name(array), lambda: array)


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, LazyTensor]
    files: list[Path]
    metadata: dict[str, Any] = field(default_factory=dict)


def read_contents(path: Path) -> Contents:
    """What `path` holds. Its kind is told from its first bytes, not its name."""
    with reading(path):
        if path.is_dir():
            return _folder(path)
        start = _first_bytes(path)
        # A safetensors file begins with its header's length, whose bytes may happen to spell "PK".
        if start[4:9] == b"\0\0\0\0{":
            return _safetensors(path, int.from_bytes(start[:8], "little"))
        if start.startswith(b"PK"):
            return _npz(path)
        if start.startswith(b"\x93NUMPY"):
            raise InputError(f"{path} holds one array. Name its folder, with a file such as q.npy for each.")
        if start[0] == 0x80:
            raise InputError(f"{path} is a pickle. {_NO_PICKLES}")
        raise InputError(
            f"{path} is not a capture. Use a safetensors or .npz file, or a folder of .npy files."
        )


def _safetensors(path: Path, header_size: int) -> Contents:
    """A safetensors file's tensors. `mx.load` would refuse float64, and take float8 for uint8."""

    def read(name: str) -> NDArray[Any]:
        # Opened anew, because a mapped file that has shrunk meanwhile would kill the process.
        with safe_open(path, "numpy") as file:
            return np.asarray(file.get_tensor(name))

    _check_header_size(path, header_size)
    tensors = {}
    with _decoding(path), safe_open(path, "numpy") as file:
        _check_count(path, len(names := file.offset_keys()))
        for name in names:
            where, header = _tensor_in(path, name), file.get_slice(name)
            if dtype := _SAFETENSORS_DTYPES.get(header.get_dtype()):
                tensors[name] = _lazy(where, header.get_shape(), np.dtype(dtype), partial(read, name))
            else:
                tensors[name] = _unreadable(where, header.get_dtype())
        return Contents(tensors, [path], file.metadata() or {})


class _LimitedReader(io.BufferedReader):
    """Limits the size of an archive's directory, which zipfile takes in one read and does not limit."""

    def read(self, size: int | None = -1, /) -> bytes:
        _check_header_size(self.name, size or 0)
        return super().read(size)


def _npz(path: Path) -> Contents:
    def read(member: zipfile.ZipInfo) -> NDArray[Any]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            return npy.read_array(file, allow_pickle=False)

    tensors = {}
    with _decoding(path), _LimitedReader(io.FileIO(path)) as stream, zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        if any(member.filename.endswith(".pkl") for member in members):
            raise InputError(f"{path} is a PyTorch checkpoint, which is a pickle. {_NO_PICKLES}")
        _check_count(path, len(members))
        for member in members:
            name = member.filename.removesuffix(".npy")
            if name == member.filename or name.startswith("__MACOSX"):
                continue
            # With bzip2 or LZMA, zipfile may unpack gigabytes to serve a read of a few bytes.
            if member.compress_type not in _BEST_COMPRESSION or member.flag_bits & _ENCRYPTED_FLAG:
                raise InputError(f"{path} is encrypted, or not packed as NumPy does. Save it with np.savez.")
            with archive.open(member) as file:
                start = file.read(_NPY_HEADER_BYTES)
            packed = min(member.compress_size, path.stat().st_size)
            size = min(member.file_size, packed * _BEST_COMPRESSION[member.compress_type])
            tensors[name] = _npy(_tensor_in(path, name), start, size, partial(read, member))
    return Contents(tensors, [path])


def _folder(path: Path) -> Contents:
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npy" and file.name[0] != ".")
    if not files:
        raise InputError(f"{path} is a folder without .npy files. Name a capture file, or a folder of them.")
    _check_count(path, len(files))
    tensors = {
        file.stem: _npy(str(file), _first_bytes(file), file.stat().st_size, partial(np.load, file))
        for file in files
    }
    return Contents(tensors, files)


def _npy(where: str, first_bytes: bytes, size: int, read: Reader) -> LazyTensor:
    start = io.BytesIO(first_bytes)
    with _decoding(where, "its .npy header cannot be read"):
        if npy.read_magic(start) == (1, 0):
            shape, _, dtype = npy.read_array_header_1_0(start)
        else:
            shape, _, dtype = npy.read_array_header_2_0(start)
    if dtype.hasobject:
        return _unreadable(where, "object", _NO_PICKLES)
    # NumPy has no bfloat16 of its own, so its files hold that as two untyped bytes.
    if dtype == np.dtype("V2"):
        dtype = np.dtype(ml_dtypes.bfloat16)
    elif dtype.kind not in "biufc" or dtype.itemsize > 8:
        return _unreadable(where, str(dtype))
    needed, available = math.prod(shape) * dtype.itemsize, size - start.tell()
    if available < needed < 2**64:
        raise _damaged(where, f"its shape {shape!s:.80} needs {needed:,} bytes, and there are {available:,}")
    return _lazy(where, list(shape), dtype, lambda: read().view(dtype))


def _unreadable(
    where: str, dtype: str, advice: str = "Save it as bfloat16, float16 or float32."
) -> LazyTensor:
    """A tensor that is an error only if something uses it."""

    def load() -> mx.array:
        raise InputError(f"{where} has the dtype {dtype:.80}. {advice}")

    return LazyTensor((), "unreadable", load)


def _first_bytes(path: Path) -> bytes:
    with reading(path):
        # Tensors are read later and out of order, which a pipe does not allow.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file. Save the capture to a file, and name that.")
        with path.open("rb") as file:
            reject_placeholder(path, start := file.read(_NPY_HEADER_BYTES))
    return start


def _lazy(where: str, shape: list[Any], dtype: np.dtype[Any], read: Reader) -> LazyTensor:
    """The tensor that `read` gives, if its shape is within the limits."""
    if len(shape) > _MOST_AXES or not all(type(n) is int and 0 <= n < 2**31 for n in shape):
        raise _damaged(where, f"its shape is {shape!s:.80}")
    if math.prod(n or 1 for n in shape) * dtype.itemsize > LARGEST_TENSOR_GIB * 2**30:
        raise InputError(f"{where} is larger than the limit of {LARGEST_TENSOR_GIB} GiB. Save fewer tokens.")

    def load() -> mx.array:
        with reading(Path(where)), _decoding(where):
            values = read()
        return to_mlx(values)

    return LazyTensor(tuple(shape), dtype.name, load)


def _check_count(path: Path, count: int) -> None:
    if count > MOST_TENSORS:
        raise InputError(f"{path} has more than the limit of {MOST_TENSORS:,} tensors. Save fewer.")


def _check_header_size(path: object, size: int) -> None:
    if size > LARGEST_HEADER_MIB * 2**20:
        raise InputError(
            f"{path}: its header is over the limit of {LARGEST_HEADER_MIB} MiB. Save fewer tensors."
        )


@contextmanager
def _decoding(where: object, problem: str = "") -> Iterator[None]:
    """Report a library's error as damage. NumPy parses headers as Python, and can raise almost anything."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        # Running out of memory is not damage, except where a deeply nested header causes it.
        if isinstance(error, InputError | OSError) or (isinstance(error, MemoryError) and not problem):
            raise
        raise _damaged(where, problem or f"{error!s:.200}" or "it ends early") from None


def _damaged(where: object, problem: str) -> InputError:
    return InputError(f"{where} is truncated or damaged: {problem}. Save or copy it again.")


def _tensor_in(path: Path, name: str) -> str:
    return f"{path}: tensor {name[:200]!r}"
