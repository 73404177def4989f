"""A copy of a git revision in a scratch folder. The checkout, its index and its refs are only read."""

import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.worker.cleanup import CleanupShell

_SUBMODULE_MODE = "160000"


class GitError(Exception):
    """git's own message."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder that does not outlive this process, however it ends."""
    folder = Path(tempfile.mkdtemp(prefix="qsabench-")).resolve()
    cleanup = CleanupShell.of_folder(str(folder))
    try:
        yield folder
    finally:
        # A build may have left read-only folders, whose contents cannot be deleted.
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
        shutil.rmtree(folder, ignore_errors=True)
        cleanup.dismiss()


def checkout_of(folder: Path) -> Path:
    try:
        return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except GitError as error:
        raise InputError(
            f"--base needs a git checkout, and {folder} is not in one ({error}). Without git, compare two "
            "settings with --base-env, --head-env or --base-python."
        ) from None


def commit_of(checkout: Path, ref: str) -> str:
    try:
        return _git(checkout, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    except GitError:
        raise InputError(
            f"--base {ref}: git knows no such revision. In CI, fetch it first: "
            "a shallow clone has only the head."
        ) from None


def export(checkout: Path, commit: str, into: Path, index: Path) -> None:
    """Write out every file of `commit`, using `index` as scratch. `git archive` would leave some out."""
    into.mkdir(parents=True, exist_ok=True)
    index.unlink(missing_ok=True)
    options = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
    try:
        _git(checkout, *options, "read-tree", commit, index=index)
        _git(checkout, *options, "checkout-index", "--all", f"--prefix={into}/", index=index)
        entries = _git(checkout, "ls-tree", "-r", "-z", commit).split("\0")
    except GitError as error:
        raise InputError(f"{commit[:12]} of {checkout} could not be exported: {error}") from None
    for entry in entries:
        if entry.startswith(_SUBMODULE_MODE):
            facts, name = entry.split("\t", 1)
            if (checkout / name / ".git").exists():
                export(checkout / name, facts.split()[2], into / name, index)


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    # Inside a git hook these point at the outer repository, whatever the folder.
    environment = {
        k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    }
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        raise GitError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        raise GitError(os.fsdecode(done.stderr).strip())
    return os.fsdecode(done.stdout).rstrip("\n")
