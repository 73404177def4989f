"""The folder for what can be made again: built kernels, and a device's peaks."""

import hashlib
from contextlib import suppress
from pathlib import Path

from platformdirs.unix import Unix

from qsabench.base.errors import InputError
from qsabench.base.files import replacing


def cache_folder() -> Path:
    """`$XDG_CACHE_HOME/qsabench`, or else `~/.cache/qsabench`, on a Mac too. It may not exist yet."""
    return Unix("qsabench").user_cache_path.absolute()


def find_intact(name: str) -> Path | None:
    """The file that `keep` stored under `name`, unless it is missing, cut short or changed."""
    with suppress(OSError, RuntimeError):
        wanted = cache_folder() / name
        for path in wanted.parent.glob(f"{wanted.stem}-*{wanted.suffix}"):
            if path == _path_for(name, path.read_bytes()):
                return path
    return None


def keep(name: str, content: bytes) -> Path | None:
    """Store `content` with its checksum in its file's name. None if the cache cannot be written."""
    with suppress(InputError, RuntimeError):
        path = _path_for(name, content)
        with replacing(path) as draft:
            draft.write_bytes(content)
        return path
    return None


def _path_for(name: str, content: bytes) -> Path:
    path = cache_folder() / name
    return path.with_stem(f"{path.stem}-{hashlib.sha256(content).hexdigest()[:20]}")
