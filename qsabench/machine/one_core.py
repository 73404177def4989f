"""Keeping a process's threads on one core while it is timed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Among the fields of /proc's `stat` that follow the process's name.
_LAST_CORE = 36


@contextmanager
def on_one_core() -> Iterator[None]:
    """MLX's CPU back end hands each call to a second thread, and cores differ in speed from moment to moment.

    The core is the one that the system has chosen, so two runs do not crowd onto one. Only Linux can do this.
    """
    stat = Path("/proc/thread-self/stat")
    if sys.platform != "linux" or not stat.exists():
        yield
        return
    allowed = os.sched_getaffinity(0)
    move_threads({int(stat.read_bytes().rpartition(b")")[2].split()[_LAST_CORE])})
    try:
        yield
    finally:
        move_threads(allowed)


def move_threads(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").iterdir():
        # It may have ended, or a sandbox may forbid this.
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cores)
