"""Reading text files, replacing files atomically, and turning the system's errors into messages."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qsabench.base.errors import InputError

_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's errors about `path` into messages."""
    if "\0" in str(path):
        raise InputError(f"{str(path)!r} is not a path: it has a NUL character.")
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: no such file. Check the path.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name a file in it.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}).") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors about `path` into messages."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(
                f"{path}: cannot be written: the disk is full or a size limit was reached "
                f"({error.strerror}). Free some space, or choose another --out."
            ) from None
        # "File exists" here means that a file stands where a folder above `path` should be.
        reason = os.strerror(errno.ENOTDIR) if error.errno == errno.EEXIST else error.strerror
        raise InputError(f"{path}: cannot be written ({reason}). Choose another --out.") from None


def reject_placeholder(path: Path, start: bytes) -> None:
    """Refuse a file whose first bytes show that the data is not there."""
    if not start:
        raise InputError(f"{path} is empty. Write or copy it again.")
    if start.startswith(_LFS_POINTER):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")


def read_bytes(path: Path, limit_mib: int) -> bytes:
    limit = limit_mib * 2**20
    with reading(path), path.open("rb") as file:
        # `read(n)` reserves n bytes, so it is given the file's size. A pipe has none, and gets the limit.
        size = os.fstat(file.fileno()).st_size
        if size > limit or len(data := file.read(size or limit + 1)) > limit:
            raise InputError(f"{path} is larger than the limit of {limit_mib} MiB for this kind of file.")
    reject_placeholder(path, data)
    return data


def read_text(path: Path, limit_mib: int) -> str:
    """A text file in UTF-8, UTF-16 (which PowerShell writes) or UTF-32, with or without a byte order mark."""
    data = read_bytes(path, limit_mib)
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text (byte {error.start}). "
            "If it is the right file, save it as UTF-8."
        ) from None


def check_writable(path: Path) -> None:
    """Fail now, rather than after the work, if `path` cannot be created or replaced."""
    with writing(path):
        if path.exists() and not path.is_file():
            kind = "a folder" if path.is_dir() else "not a regular file"
            raise InputError(f"{path} is {kind}. Give --out a file name.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path} is read-only. Choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        probe = _scratch_beside(_resolved(path))
        try:
            probe.write_bytes(b"\n")
        finally:
            probe.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write to. It then takes the place of `path`, whole or not at all."""
    with writing(path):
        target = _resolved(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = _scratch_beside(target)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            with suppress(OSError):
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def _resolved(path: Path) -> Path:
    # Path.resolve raises RuntimeError for a loop of links.
    return Path(os.path.realpath(path))


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".qsabench-{secrets.token_hex(4)}.tmp")
