"""Digests of the code that a run depends on, so that it is not resumed with other code."""

import hashlib
import importlib.util
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from qsabench.base.privacy import public_path
from qsabench.importing.installed import is_installed, module_file

PACKAGE = Path(__file__).resolve().parents[1]
# Python opens these by itself, so no import shows them. Those beside a module count as part of it.
_KERNEL_SUFFIXES = (".cu", ".cuh", ".metal", ".h", ".hpp", ".c", ".cpp", ".ptx")


class Sources:
    """Digests by module name. Installed libraries are left out: the environment has their versions."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._digests: dict[str, str] = {}

    def add_named(self, values: Iterable[object]) -> None:
        """The Python files among a job's settings, such as patches, which do not stay imported."""
        for value in values:
            if isinstance(value, list):
                self.add_named(value)
            elif isinstance(value, str) and value.endswith(".py"):
                self._digests[public_path(value)] = _module_digest(Path(value))

    def current(self) -> dict[str, str]:
        """The digests of qsabench, and of every other module that has been imported so far."""
        if "qsabench" not in self._digests:
            files = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", *_KERNEL_SUFFIXES)]
            self._digests["qsabench"] = _digest(sorted(files))
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            file = module_file(sys.modules[name])
            if file and not is_installed(file) and not file.is_relative_to(PACKAGE) and not _is_made(name):
                self._digests[name] = _module_digest(file)
        return dict(sorted(self._digests.items()))

    def of(self, names: Iterable[str]) -> dict[str, str | None]:
        """The digests of `names`, also of modules that this process has not needed yet."""
        known = self.current()
        return {name: known.get(name) or _unimported_digest(name) for name in names}


def _is_made(name: str) -> bool:
    """Whether an installed library generated the module, as torch.compile does for every kernel."""
    owner = module_file(sys.modules.get(name.partition(".")[0]))
    return owner is not None and is_installed(owner)


def _unimported_digest(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except Exception:  # Finding a submodule runs the user's package.
        return None
    return _module_digest(Path(spec.origin)) if spec and spec.origin else None


def _module_digest(file: Path) -> str:
    return _digest([file, *_kernels_in(file.parent)])


@cache
def _kernels_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if path.suffix in _KERNEL_SUFFIXES)


def _digest(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        if file.is_file():
            digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
