"""Reading text files, replacing files atomically, and turning the system's errors into messages."""

import errno
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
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
def writing(path: Path, flag: str = "--out") -> Iterator[None]:
    """Turn the system's errors about `path` into messages."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(
                f"{path}: cannot be written: the disk is full or a size limit was reached "
                f"({error.strerror}). Free some space, or choose another {flag}."
            ) from None
        # "File exists" here means that a file stands where a folder above `path` should be.
        reason = os.strerror(errno.ENOTDIR) if error.errno == errno.EEXIST else error.strerror
        raise InputError(f"{path}: cannot be written ({reason}). Choose another {flag}.") from None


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


def read_text(path: Path, limit_mib: int, errors: str = "strict") -> str:
    """A text file in UTF-8, UTF-16 (which PowerShell writes) or UTF-32, with or without a byte order mark."""
    data = read_bytes(path, limit_mib)
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding, errors)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text (byte {error.start}). "
            "If it is the right file, save it as UTF-8."
        ) from None


def check_writable(path: Path) -> None:
    """Raise the system's error now, and not after the work, if no file can be written beside `path`."""
    probe = _draft_beside(resolved(path))
    probe.parent.mkdir(parents=True, exist_ok=True)
    try:
        probe.write_bytes(b"\n")
    finally:
        probe.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path, last_check: Callable[[Path], None] = lambda draft: None) -> Iterator[Path]:
    """Give a draft to write to, which then takes the place of `path`, whole or not at all.

    This is for qsabench's own cache. A file that a user names is written through a `Destination`.
    """
    with writing(path):
        target = resolved(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = _draft_beside(target)
        try:
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            last_check(draft)
            with suppress(OSError):
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def resolved(path: str | Path) -> Path:
    """`path` with its links followed. Unlike `Path.resolve`, this does not raise for a loop of links."""
    return Path(os.path.realpath(path))


def _draft_beside(path: Path) -> Path:
    return path.with_name(f".qsabench-{secrets.token_hex(4)}.tmp")
