"""Tensor files: safetensors, .npz and folders of .npy. Headers are checked at once, data is read on use."""

import io
import json
import math
import stat
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO, Any

import mlx.core as mx
import numpy as np

from qsabench.arrays import dtype_name, to_mlx
from qsabench.base.errors import InputError
from qsabench.base.files import reading, reject_placeholder

LARGEST_TENSOR_GIB = 64
LARGEST_HEADER_MIB = 16
MOST_TENSORS = 100_000
_MOST_AXES = 8
# NumPy reads as long a header as a .npy file claims, so it is given only this much.
_NPY_START = 2**14
# No deflate stream expands further, so a zip entry that claims to is damaged.
_BEST_COMPRESSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_ENCRYPTED = 1
_SAFETENSORS_DTYPES = {
    "BF16": "V2", "F16": "<f2", "F32": "<f4", "F64": "<f8", "C64": "<c8", "BOOL": "?", "I8": "i1",
    "I16": "<i2", "I32": "<i4", "I64": "<i8", "U8": "u1", "U16": "<u2", "U32": "<u4", "U64": "<u8",
}  # fmt: skip
_NO_PICKLES = "qsabench never unpickles, since that can run code. Save the tensors as safetensors."

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read or generated yet."""

    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], mx.array]

    @classmethod
    def of(cls, array: mx.array) -> "Stored":
        return cls(tuple(array.shape), dtype_name(array), lambda: array)


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, Stored]
    files: list[Path]
    metadata: dict[str, Any] = field(default_factory=dict)


def read_contents(path: Path) -> Contents:
    """What `path` holds. Its kind is told from its first bytes, not its name."""
    with reading(path):
        if path.is_dir():
            return _folder(path)
        _require_regular(path)
        with path.open("rb") as file:
            start = file.read(64)
        reject_placeholder(path, start)
        if start[8:9] == b"{" and start[4:8] == bytes(4):
            return _safetensors(path)
        if start.startswith(b"PK"):
            return _npz(path)
        if start.startswith(b"\x93NUMPY"):
            raise InputError(f"{path} holds one array. Name its folder, with a file such as q.npy for each.")
        if start[8:9] == b"{":
            return _safetensors(path)
        if start[0] == 0x80:
            raise InputError(f"{path} is a pickle. {_NO_PICKLES}")
        raise InputError(
            f"{path} is not a capture. Use a safetensors or .npz file, or a folder of .npy files."
        )


def _open(path: Path) -> IO[bytes]:
    return path.open("rb")


def _require_regular(path: Path) -> None:
    """Tensors are read later and out of order, which a pipe does not allow."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise InputError(f"{path} is not a regular file. Save the capture to a file, and name that.")


def _long_header(path: Path) -> InputError:
    return InputError(
        f"{path}: its list of tensors is larger than the limit of {LARGEST_HEADER_MIB} MiB. Save fewer."
    )


def _damaged(where: object, problem: str) -> InputError:
    return InputError(f"{where} is truncated or damaged: {problem}. Save or copy it again.")


def _safetensors(path: Path) -> Contents:
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > size - 8:
            raise _damaged(path, f"its header claims {length:,} bytes, and the file has {size:,}")
        if length > LARGEST_HEADER_MIB * 2**20:
            raise _long_header(path)
        try:
            header = json.loads(file.read(length))
        except (ValueError, RecursionError):
            raise _damaged(path, "its header is not valid JSON") from None
    metadata = header.pop("__metadata__", None)
    _check_count(path, len(header))
    tensors = {}
    for name, entry in header.items():
        where = _tensor_in(path, name)
        match entry:
            case {"dtype": str(code), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
                0 <= begin <= end < 2**64
            ):
                pass
            case _:
                raise _damaged(where, "it lacks a valid dtype, shape or offsets")
        if 8 + length + end > size:
            raise _damaged(where, f"it claims to end at byte {8 + length + end:,}, and the file has {size:,}")
        if code in _SAFETENSORS_DTYPES:
            dtype = np.dtype(_SAFETENSORS_DTYPES[code])
            opener = partial(_open, path)
            tensors[name] = _raw(where, opener, 8 + length + begin, end - begin, shape, dtype)
            if math.prod(shape) * dtype.itemsize != end - begin:
                raise _damaged(where, f"its shape {shape} and dtype do not fill its {end - begin:,} bytes")
        else:
            tensors[name] = _unreadable(where, code)
    return Contents(tensors, [path], metadata if isinstance(metadata, dict) else {})


class _HeaderReader(io.BufferedReader):
    """zipfile takes an archive's whole directory in one read, before its entries can be counted."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > LARGEST_HEADER_MIB * 2**20:
            raise _long_header(Path(self.name))
        return super().read(size)


def _npz(path: Path) -> Contents:
    @contextmanager
    def opened(member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        with _unzipping(path), zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file

    tensors = {}
    with _unzipping(path), _HeaderReader(io.FileIO(path)) as stream, zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
        if any(member.filename.endswith(".pkl") for member in members):
            raise InputError(f"{path} is a PyTorch checkpoint, which is a pickle. {_NO_PICKLES}")
        _check_count(path, len(members))
        for member in members:
            name = member.filename.removesuffix(".npy")
            if name == member.filename or name.startswith("__MACOSX"):
                continue
            # zipfile puts no bound on what it unpacks at a time from the other methods.
            if member.compress_type not in _BEST_COMPRESSION or member.flag_bits & _ENCRYPTED:
                raise InputError(f"{path} is encrypted, or not packed as NumPy does. Save it with np.savez.")
            with archive.open(member) as file:
                start = file.read(_NPY_START)
            packed = min(member.compress_size, path.stat().st_size)
            size = min(member.file_size, packed * _BEST_COMPRESSION[member.compress_type])
            tensors[name] = _npy(_tensor_in(path, name), start, partial(opened, member), size)
    return Contents(tensors, [path])


@contextmanager
def _unzipping(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise _damaged(path, f"{error!s:.200}" or "it ends early") from None


def _tensor_in(path: Path, name: str) -> str:
    return f"{path}: tensor {name[:200]!r}"


def _folder(path: Path) -> Contents:
    files = sorted(file for file in path.iterdir() if file.suffix.lower() == ".npy" and file.name[0] != ".")
    if not files:
        raise InputError(f"{path} is a folder without .npy files. Name a capture file, or a folder of them.")
    _check_count(path, len(files))
    tensors = {}
    for file in files:
        with reading(file):
            _require_regular(file)
            with file.open("rb") as stream:
                start = stream.read(_NPY_START)
            reject_placeholder(file, start)
            tensors[file.stem] = _npy(str(file), start, partial(_open, file), file.stat().st_size)
    return Contents(tensors, files)


def _npy(where: str, first_bytes: bytes, opener: Opener, size: int) -> Stored:
    start = io.BytesIO(first_bytes)
    try:
        first = np.lib.format.read_magic(start) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = read(start)
    except Exception:  # The header is a Python literal, and its parser can raise almost anything.
        raise _damaged(where, "its .npy header cannot be read") from None
    if dtype.hasobject:
        return _unreadable(where, "object", _NO_PICKLES)
    if not (dtype.kind in "biufc" and dtype.itemsize <= 8) and dtype != np.dtype("V2"):
        return _unreadable(where, str(dtype))
    return _raw(where, opener, start.tell(), size - start.tell(), list(shape), dtype, fortran)


def _raw(
    where: str,
    opener: Opener,
    offset: int,
    available: int,
    shape: list[Any],
    dtype: np.dtype[Any],
    fortran: bool = False,
) -> Stored:
    if len(shape) > _MOST_AXES or not all(type(n) is int and 0 <= n < 2**31 for n in shape):
        raise _damaged(where, f"its shape is {shape!s:.80}")
    needed = math.prod(shape) * dtype.itemsize
    if needed > available:
        raise _damaged(where, f"its shape {shape} needs {needed:,} bytes, and there are {available:,}")
    if math.prod(n or 1 for n in shape) * dtype.itemsize > LARGEST_TENSOR_GIB * 2**30:
        raise InputError(f"{where} is larger than the limit of {LARGEST_TENSOR_GIB} GiB. Save fewer tokens.")

    def load() -> mx.array:
        with reading(Path(where)), opener() as file:
            if isinstance(file, zipfile.ZipExtFile):
                file.read(offset)  # Seeking would turn the checksum off.
            else:
                file.seek(offset)
            data = file.read(needed)
        if len(data) < needed:
            raise _damaged(where, "its data ends early")
        return to_mlx(np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C"))

    return Stored(tuple(shape), dtype_name(np.empty(0, dtype)), load)


def _unreadable(where: str, dtype: str, advice: str = "Save it as bfloat16, float16 or float32.") -> Stored:
    """A tensor that is an error only if something uses it."""

    def load() -> mx.array:
        raise InputError(f"{where} has the dtype {dtype:.80}. {advice}")

    return Stored((), "unreadable", load)


def _check_count(path: Path, count: int) -> None:
    if count > MOST_TENSORS:
        raise InputError(f"{path} has more than the limit of {MOST_TENSORS:,} tensors. Save fewer.")
