"""Telling the user's own modules from installed libraries."""

import sys
import sysconfig
from functools import cache
from pathlib import Path


def module_file(module: object) -> Path | None:
    # Not getattr, which makes lazy modules import things.
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or not Path(file).is_absolute():
        return None
    return Path(file) if is_installed(Path(file)) else Path(file).resolve()


def is_installed(path: Path) -> bool:
    in_packages = "site-packages" in path.parts or "dist-packages" in path.parts
    return in_packages or any(path.is_relative_to(folder) for folder in _library_folders())


@cache
def _library_folders() -> list[Path]:
    """The standard library, and folders on the path that `pip install --target` filled."""
    targets = [Path(entry) for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]
    return [Path(sysconfig.get_path("stdlib")).resolve(), *targets]
