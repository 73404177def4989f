"""The base's environment, in which nothing leads back into the checkout."""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.paths import paths_in, within
from qsabench.importing.module import hidden_names
from qsabench.worker.own_tree import installed_from
from qsabench.worker.sources import PACKAGE
from qsabench.worker.tree import Tree

# Some CI systems can only cache what lies in the checkout, so these are put there. They hold no project.
_CACHES = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "PIP_CACHE_DIR", "UV_CACHE_DIR")


def share(paths: Sequence[str], checkout: Path, exported: Path) -> list[str]:
    """Link the paths of `--share` into the export, where a relative path finds them too."""
    for path in map(Path, paths):
        # The path may itself be a link, to a disk with more room.
        folder = within(path.absolute().parent, checkout)
        if not path.exists() or folder is None or path.name == "..":
            raise InputError(f"--share {path}: no such file or folder inside the checkout.")
        link = exported / folder / path.name
        if link.exists() and not link.samefile(path):
            raise InputError(
                f"--share {path}: the base has its own. Name only files that git does not track."
            )
        if not link.exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(path.absolute())
    return [str(Path(path).absolute()) for path in paths]


def base_tree(checkout: Path, exported: Path, shared: Sequence[str], base_only: Sequence[str]) -> Tree:
    """The base's tree. It shares any path in `base_only`, the values of variables that the head lacks."""
    tree = Tree(own=str(exported), other=str(checkout), checkout=str(checkout))
    named = [text[start:end] for text in base_only for start, end in paths_in(text)]
    meant = [
        path for path in named if (twin := tree.twin(path)) and not twin.exists() and Path(path).exists()
    ]
    caches = [tempfile.gettempdir(), *filter(None, map(os.environ.get, _CACHES))]
    wanted = (*shared, *meant, str(PACKAGE), *caches)
    # The checkout as a whole, or a folder around it, is never shared.
    return replace(
        tree, shared=tuple(path for path in wanted if within(path, checkout) not in (None, Path()))
    )


def base_variables(tree: Tree, given: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The variables to set for a process of the base that starts in `folder`."""
    variables = {name: tree.redirected(value) for name, value in {**os.environ, **given}.items()}
    # A Python that the base starts would follow an editable install into the checkout.
    sources = [source for _, source, editable in installed_from(tree.checkout) if editable]
    entries = [*sys.path[1:], *(str(each) for source in sources for each in (source / "src", source))]
    twins = [str(twin) for twin in map(tree.twin, entries) if twin and not hidden_names(twin)]
    if path := [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep)), *twins]:
        variables["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(path))
    variables["PWD"] = str(folder)
    return {name: value for name, value in variables.items() if value != os.environ.get(name)}
