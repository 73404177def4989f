"""A copy of a git revision in a scratch folder. The checkout, its index and its refs are only read."""

import os
from collections.abc import Iterator
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.paths import within
from qsabench.jobs.gate.git import GitError, git
from qsabench.jobs.gate.submodules import Clone, Submodule

_SUBMODULE_MODE = "160000"
_WHOLE_AND_QUIET = (
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "core.fsmonitor=",
    "core.hooksPath=/dev/null",
)


def checkout_of(folder: Path) -> Path:
    try:
        return Path(git(folder, "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise InputError(
            f"--base needs a git checkout, and {folder} is not in one ({error}). Without git, compare two "
            "settings with --base-env, --head-env or --base-python."
        ) from None


def commit_of(checkout: Path, ref: str) -> str:
    try:
        return git(checkout, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitError:
        raise InputError(
            f"--base {ref}: git knows no such revision. In CI, fetch it first: "
            "a shallow clone has only the head."
        ) from None


def export(checkout: Path, commit: str, into: Path, index: Path) -> list[str]:
    """Write out every file of `commit`, with `index` and its folder as scratch. Returns what to warn of."""
    try:
        warnings = list(_export(Clone.at(checkout), commit, into, index))
    except GitError as error:
        raise InputError(
            f"{commit[:12]} of {checkout} could not be exported: {error}\n"
            "A partial clone or a shallow submodule must be able to fetch. Otherwise clone it in full."
        ) from None
    for parent, folders, files in os.walk(into):
        for link in filter(Path.is_symlink, (Path(parent, name) for name in folders + files)):
            _relink(link.relative_to(into), checkout, into)
    return warnings


def _export(clone: Clone, commit: str, into: Path, index: Path) -> Iterator[str]:
    for entry in _write_files(clone, commit, into, index):
        facts, _, name = entry.partition("\t")
        if (
            facts.startswith(_SUBMODULE_MODE)
            and not (submodule := Submodule(clone, commit, name)).is_left_out
        ):
            pinned = facts.split()[1]
            try:
                found = submodule.clone_with(pinned, index.parent)
            except GitError as error:
                problem = f"its submodule {name} at {pinned[:12]} cannot be fetched ({error})"
                if submodule.is_in_head:
                    raise GitError(problem) from None
                yield f"The base is not whole: {problem}"
            else:
                yield from _export(found, pinned, into / name, index)


def _write_files(clone: Clone, commit: str, into: Path, index: Path) -> list[str]:
    """A checkout with `into` as its work tree, so that the revision's own attributes apply.

    `git archive` would leave some files out. Returns the entries of the index.
    """
    into.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    options = [word for setting in _WHOLE_AND_QUIET for word in ("-c", setting)]
    variables = {"GIT_DIR": str(clone.store), "GIT_WORK_TREE": str(into), "GIT_INDEX_FILE": str(index)}

    def run(*arguments: str, stdin: str = "") -> str:
        return git(into, *options, *arguments, variables=variables, stdin=stdin)

    read_tree = ("read-tree", "--no-recurse-submodules")
    run(*read_tree, commit)
    # A filter may be a script of the project's, which has to be there first.
    if run("ls-files", ":(exclude,attr:!filter)", ":(exclude,attr:filter=lfs)"):
        run("checkout-index", "-z", "--stdin", stdin=run("ls-files", "-z", ":(attr:!filter)"))
    # This fetches all that a partial clone lacks at once, where checkout-index would ask for each file.
    run(*read_tree, "--reset", "-u", commit)
    return run("ls-files", "--stage", "-z").split("\0")


def _relink(name: Path, checkout: Path, into: Path) -> None:
    """Make a link lead to the export's own file, or else out of the project to where the checkout's would."""
    link = into / name
    text = link.readlink()
    if text.is_absolute() or os.path.normpath(name.parent / text).split("/")[0] == "..":
        target = Path(os.path.normpath((checkout / name).parent / text))
        inner = within(target, checkout)
        link.unlink()
        link.symlink_to(target if inner is None else into / inner)
