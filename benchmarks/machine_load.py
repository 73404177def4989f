"""A loaded machine, for the benchmarks that measure on one."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# It ends by itself if its parent is killed.
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(100_000))"


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    processes = [subprocess.Popen([sys.executable, "-c", SPIN]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
