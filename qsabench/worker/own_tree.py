"""Making one side of a gate import its own copy of the project, and checking that it read no other.

An editable install points both sides at the checkout, and an ordinary install at one copy in
site-packages. Either way both would run the same code, and the gate could never fail.
"""

import filecmp
import importlib.util
import json
import os
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

from qsabench.base.errors import InputError
from qsabench.base.paths import within
from qsabench.importing.installed import is_installed, module_file
from qsabench.worker.reads import Reads, mapped_files
from qsabench.worker.tree import Tree

# In a gate on qsabench itself, these are the code under test and the rest is the harness.
_KERNEL_PACKAGES = ("kernels", "suites", "tables")


class OwnTree:
    """An import finder that moves whatever the others find in the other side's tree to this side's."""

    def __init__(self, tree: Tree, is_child: bool = False) -> None:
        self._tree, self._folder_twin = tree, cache(tree.twin)
        self._verified: set[str] = set()
        self._used: set[tuple[str, bool]] = set()
        # Stale or stray bytecode must neither be left in the checkout nor outlive an edit.
        sys.dont_write_bytecode = True
        self._installed = {
            file.parts[0].partition(".")[0]
            for record, _, editable in installed_from(tree.checkout)
            for file in (not editable and metadata.PathDistribution(record).files) or []
        } - {"qsabench"}
        sys.path[:] = [str(tree.twin(entry) or entry) for entry in sys.path]
        sys.meta_path.insert(0, self)
        if Path(tree.own, "qsabench", "kernels").is_dir():
            use_kernels_of(Path(tree.own, "qsabench"))
        self._reads = Reads(tree.log, is_child)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == "qsabench":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        # A package is found by its folder, and a module by its file.
        places = list(spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else []))
        moved = [self._twin(place) for place in places if place]
        if not any(moved):
            return spec
        own = PathFinder.find_spec(name, [str(place.parent) for place in moved if place])
        if own is None and moved[0] and (init := moved[0] / "__init__.py").is_file():
            own = importlib.util.spec_from_file_location(name, init)
        if own is None:
            raise ModuleNotFoundError(
                f"No module named {name!r} in this side's tree. Commit it, or build it with --setup",
                name=name,
            )
        return own

    def verify(self, libraries: bool) -> None:
        """Refuse to go on if any of the project came from outside this side's tree.

        Listing the loaded `libraries` takes too long to do after every sample.
        """
        for name in sorted(sys.modules.keys() - self._verified):
            self._verified.add(name)
            self._verify_module(name)
        used = {*self._reads.take(), *((file, False) for file in (mapped_files() if libraries else ()))}
        for path, runs in sorted(used - self._used):
            self._used.add((path, runs))
            self._verify_use(path, runs)

    def _verify_module(self, name: str) -> None:
        file = module_file(sys.modules.get(name))
        if file is None:
            return
        if name.partition(".")[0] in self._installed and is_installed(file):
            advice = "Install the project with `pip install -e`, or put its folder on PYTHONPATH."
        elif self._twin(str(file)):
            advice = (
                "Import it by name rather than by path. If Python or qsabench imports it first, as with "
                "MLX itself, install the base in another environment and use --base-python."
            )
        else:
            return
        raise InputError(
            f"Both sides would import the same {name!r}, from {file.parent}, so the gate could never "
            f"fail. {advice}"
        )

    def _verify_use(self, path: str, runs: bool) -> None:
        twin = self._twin(path)
        if twin is None:
            return
        # What reads the same on both sides hides nothing. A program could go on to read other files.
        if not runs and _reads_as(Path(path), twin):
            return
        raise InputError(
            f"Both sides would {'use' if runs else 'read'} the same {path}, so the gate could not see a "
            "change to it. Name it relative to __file__, and build it with --setup if git does not track "
            "it. If it is an input that both sides should share, pass it to --share."
        )

    def _twin(self, path: str) -> Path | None:
        # Asking about each folder once is far quicker, and torch alone has a thousand modules.
        is_plain = os.path.isfile(path) and not os.path.islink(path)  # noqa: PTH113, PTH114
        if is_plain and not self._folder_twin(path.rpartition("/")[0]):
            return None
        return self._tree.twin(path)


def _reads_as(path: Path, twin: Path) -> bool:
    """Whether `path` and `twin` hold the same bytes or visible names. Any folder on `sys.path` passes."""
    if path.is_dir() or twin.is_dir():
        ours, theirs = ({each.name for each in folder.glob("[!.]*")} for folder in (path, twin))
        return ours ^ theirs <= {"__pycache__"} or path in map(Path, sys.path)
    return not path.is_file() or (twin.is_file() and filecmp.cmp(path, twin, False))


def installed_from(checkout: str) -> Iterator[tuple[Path, Path, bool]]:
    """For each distribution that was built in `checkout`: its record, its source, and if it is editable."""
    for entry in sys.path:
        for record in Path(entry).glob("*.dist-info/direct_url.json"):
            source = json.loads(record.read_text(encoding="utf-8"))
            folder = Path(unquote(urlsplit(source.get("url", "")).path))
            if "dir_info" in source and within(folder, checkout):
                yield record.parent, folder, bool(source["dir_info"].get("editable"))


def use_kernels_of(package: Path) -> None:
    """Take the code under test from another copy of qsabench. Call this before any of it is imported."""
    for name in _KERNEL_PACKAGES:
        if (package / name).is_dir():
            importlib.import_module(f"qsabench.{name}").__path__ = [str(package / name)]
