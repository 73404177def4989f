"""Cleaning up after this process even when it is killed.

A shell waits on a pipe which only this process holds open. However the process
ends, the pipe closes and the shell does its one job.
"""

import subprocess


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
        """The job has been done in the ordinary way."""
        self._shell.kill()
        self._shell.communicate()
