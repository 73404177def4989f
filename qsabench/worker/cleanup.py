"""Cleaning up after this process even when it is killed.

A shell waits on a pipe which only this process holds open. However the process
ends, the pipe closes and the shell does its one job.
"""

import os
import shutil
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class CleanupShell:
    def __init__(self, script: str, argument: str) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", f"read -r _; {script}", "sh", argument],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"PATH": "/usr/bin:/bin"},
            start_new_session=True,
        )

    @classmethod
    def of_process_group(cls, group: int) -> "CleanupShell":
        return cls('kill -s KILL -- "-$1"', str(group))

    @classmethod
    def of_folder(cls, folder: str) -> "CleanupShell":
        # The second try is for read-only folders, and files that a dying worker was still writing.
        return cls('rm -rf -- "$1"; sleep 1; chmod -R u+rwx "$1"; rm -rf -- "$1"', folder)

    def dismiss(self) -> None:
        """End the shell without its job, which has been done in the ordinary way."""
        self._shell.kill()
        self._shell.communicate()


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
