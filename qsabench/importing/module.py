"""A benchmark file as a module: the name that it gets, and the folders that it imports from."""

import ast
import importlib.util
import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from qsabench import arrays
from qsabench.base.files import read_text

_LARGEST_FILE_MIB = 16
_STAND_IN = "__benchmark__"
_PROJECT_MARKS = ("pyproject.toml", "setup.py")


def read_source(path: Path) -> bytes:
    """A Python file, also in PowerShell's UTF-16. Other bytes are kept, for Python's own coding line."""
    return read_text(path, _LARGEST_FILE_MIB, "surrogateescape").encode(errors="surrogateescape")


def project_folders(file: Path, checkout: Path | None) -> list[Path]:
    """The nearest Python project, the repository and the working folder. The first two may have a src/."""
    checkout = checkout or next((each for each in file.parents if (each / ".git").exists()), None)
    inside = (each for each in file.parents if not checkout or each.is_relative_to(checkout))
    project = next((each for each in inside if any((each / name).is_file() for name in _PROJECT_MARKS)), None)
    roots = [folder for root in (project, checkout) if root for folder in (root / "src", root)]
    return [folder for folder in (*roots, Path.cwd()) if folder.is_dir()]


def hidden_names(folder: Path) -> list[str]:
    """The modules in `folder` that are named like Python's own, or like an array library."""
    files = itertools.chain(folder.glob("*.py"), (init.parent for init in folder.glob("*/__init__.py")))
    return [file.stem for file in files if _is_reserved(file.stem)]


@dataclass(frozen=True)
class BenchmarkModule:
    """How to import `file` as `name`, in this process or in a child that was sent this record.

    `top` is the outermost package, or else the file. `folders` come first for imports, except that those
    which are `demoted` must not answer for a module of Python's or for the `hidden` name.
    """

    file: str
    name: str
    top: str
    folders: list[str]
    demoted: list[str]
    hidden: str | None

    @classmethod
    def of(cls, file: Path, syntax: ast.Module, project: Sequence[Path]) -> "BenchmarkModule":
        depth = max((node.level for node in ast.walk(syntax) if isinstance(node, ast.ImportFrom)), default=0)
        top, parts = file, [file.stem]
        while top.parent.name and (len(parts) <= depth or _is_package(top.parent)):
            top = top.parent
            parts.insert(0, top.name)
        folders = list(dict.fromkeys([*([top.parent] if _is_package(top) else []), file.parent, *project]))
        # The file's own package goes before an installed copy of it, as under pytest.
        is_taken = _is_taken(parts[0], top, [] if _is_package(top) else [*map(str, folders), *sys.path])
        hides = is_taken if top == file else _is_taken(file.stem, file, [*map(str, folders), *sys.path])
        demoted = [
            folder
            for folder in folders
            if (folder == file.parent and hides)
            or (hidden_names(folder) and (folder != file.parent or top != file))
        ]
        return cls(
            file=str(file),
            name=".".join([_STAND_IN if is_taken else parts[0], *(p.replace(".", "_") for p in parts[1:])]),
            top=str(top),
            folders=list(map(str, folders)),
            demoted=list(map(str, demoted)),
            hidden=file.stem if hides else None,
        )

    def install(self) -> None:
        # A demoted folder goes last on the path, so that it does no harm in a child that has no finder.
        first = [folder for folder in self.folders if folder not in self.demoted]
        sys.path[:] = [*first, *(entry for entry in sys.path if entry not in self.folders), *self.demoted]
        ours = [at for at, finder in enumerate(sys.meta_path) if isinstance(finder, _ModuleFinder)]
        sys.meta_path.insert(min([*ours, sys.meta_path.index(PathFinder)]), _ModuleFinder(self))


class _ModuleFinder:
    def __init__(self, module: BenchmarkModule) -> None:
        self._module, self._path = module, set(sys.path)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        module, top = self._module, Path(self._module.top)
        if name == module.name:
            return importlib.util.spec_from_file_location(
                name, module.file, loader=_FreshLoader(name, module.file)
            )
        if name == module.name.partition(".")[0]:
            if _is_package(top):
                return importlib.util.spec_from_file_location(name, top / "__init__.py")
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = [str(top)]
            return spec
        if path is None and module.demoted and name != module.hidden and not _is_reserved(name):
            inserted = itertools.takewhile(lambda entry: entry not in self._path, sys.path)
            return PathFinder.find_spec(name, [*inserted, *module.folders, *sys.path])
        return None


class _FreshLoader(SourceFileLoader):
    """A loader that uses no cached bytecode, which can outlive a quick edit."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(read_source(Path(self.path)), self.path, "exec", dont_inherit=True)


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").is_file()


def _is_reserved(name: str) -> bool:
    return name in sys.stdlib_module_names or any(name == each.partition(".")[0] for each in arrays.LIBRARIES)


def _is_taken(name: str, place: Path, path: Sequence[str]) -> bool:
    """Whether `import name` should give something other than the file or folder at `place`."""
    if name in sys.modules:
        return str(place) not in getattr(sys.modules[name], "__path__", [])
    others = [entry for entry in path if Path(entry).resolve() != place.parent]
    spec = PathFinder.find_spec(name, others) if others else None
    return "." in name or _is_reserved(name) or bool(spec and (spec.origin or place.is_file()))
