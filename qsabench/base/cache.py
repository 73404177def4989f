"""The folder for what can be made again: built kernels, and a device's peaks."""

from pathlib import Path

from platformdirs.unix import Unix


def cache_folder() -> Path:
    """`$XDG_CACHE_HOME/qsabench`, or else `~/.cache/qsabench`, on a Mac too. It may not exist yet."""
    return Unix("qsabench").user_cache_path.absolute()
