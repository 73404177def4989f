"""Making one side of a gate import its own copy of the project, and checking that it did.

An editable install points both sides at the checkout, and an ordinary install at one copy in
site-packages. Either way both would run the same code, and the gate could never fail.
"""

import importlib.util
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from qsabench.base.errors import InputError
from qsabench.worker.sources import PACKAGE, is_installed, module_file

# In a gate on qsabench itself, these are the code under test and the rest is the harness.
_KERNEL_PACKAGES = ("kernels", "suites", "tables")


@dataclass(frozen=True)
class Tree:
    """One side of a gate imports the project from `own`, and nothing from `other`."""

    own: str
    other: str
    checkout: str


class OwnTree:
    """An import finder that moves whatever the others find in the other side's tree to this side's."""

    def __init__(self, tree: Tree) -> None:
        self._own, self._other = Path(tree.own).resolve(), Path(tree.other).resolve()
        self._checkout = Path(tree.checkout).resolve()
        self._verified: set[str] = set()
        # Stale or stray bytecode must neither be left in the checkout nor outlive an edit.
        sys.dont_write_bytecode = True
        roots = [str(root) for root in (self._own / "src", self._own) if root.is_dir()]
        sys.path[:] = roots + [str(self._moved(Path(entry)) or entry) for entry in sys.path]
        sys.meta_path.insert(0, self)
        self._installed = _installed_from(self._checkout) - {"qsabench"}
        if (self._own / "qsabench" / "kernels").is_dir():
            use_kernels_of(self._own / "qsabench")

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
        moved = [self._moved(Path(place)) for place in places if place]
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

    def verify(self) -> None:
        """Refuse to go on if any of the project's code came from outside this side's tree."""
        if sys.modules.keys() <= self._verified:
            return
        for name in sorted(sys.modules.keys() - self._verified):
            self._verified.add(name)
            file = module_file(sys.modules.get(name))
            if file is None or file.is_relative_to(PACKAGE):
                continue
            if name.partition(".")[0] in self._installed and is_installed(file):
                advice = "Install the project with `pip install -e`, or put its folder on PYTHONPATH."
            elif self._moved(file):
                advice = (
                    "Import it by name rather than by path. If Python or qsabench imports it first, as with "
                    "MLX itself, install the base in another environment and use --base-python."
                )
            else:
                continue
            raise InputError(
                f"Both sides would import the same {name!r}, from {file.parent}, so the gate could never "
                f"fail. {advice}"
            )

    def _moved(self, path: Path) -> Path | None:
        """This side's twin of `path`, if that lies in the other side's tree and is not a library there."""
        if is_installed(path):
            return None
        path = path.resolve()
        if path.is_relative_to(self._other) and not is_installed(path):
            # The export lies inside the checkout if the temporary folder does.
            if self._own.is_relative_to(self._other) and path.is_relative_to(self._own):
                return None
            return self._own / path.relative_to(self._other)
        return None


def _installed_from(checkout: Path) -> set[str]:
    """The top-level modules of the distributions that were built from `checkout` and copied away."""
    names: set[str] = set()
    for entry in sys.path:
        for record in Path(entry).glob("*.dist-info/direct_url.json"):
            source = json.loads(record.read_text(encoding="utf-8"))
            inside = f"{source.get('url')}/".startswith(f"{checkout.as_uri()}/")
            if inside and "dir_info" in source and not source["dir_info"].get("editable"):
                files = metadata.PathDistribution(record.parent).files or []
                names |= {file.parts[0].partition(".")[0] for file in files}
    return names


def use_kernels_of(package: Path) -> None:
    """Take the code under test from another copy of qsabench. Call this before any of it is imported."""
    for name in _KERNEL_PACKAGES:
        if (package / name).is_dir():
            importlib.import_module(f"qsabench.{name}").__path__ = [str(package / name)]
