"""Running git."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

# Inside a git hook these point at the outer repository, whatever the folder.
_OF_A_HOOK = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


class GitError(Exception):
    """git's own message."""


def git(folder: Path, *arguments: str, variables: Mapping[str, str] = {}, stdin: str = "") -> str:
    environment = {name: value for name, value in os.environ.items() if name not in _OF_A_HOOK}
    environment.update(variables)
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, input=os.fsencode(stdin), capture_output=True
        )
    except OSError as error:
        raise GitError(f"git cannot be run: {error.strerror}") from None
    if done.returncode:
        raise GitError(os.fsdecode(done.stderr).strip())
    return os.fsdecode(done.stdout).rstrip("\n")
