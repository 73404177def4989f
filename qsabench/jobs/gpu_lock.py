"""Two runs on one GPU take turns."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from qsabench.jobs.progress import Progress
from qsabench.worker.client import WorkerClient

# Not the temporary folder, which differs between users and between jobs of a scheduler.
LOCK_FOLDER = Path(os.environ.get("QSABENCH_LOCK_FOLDER") or "/tmp")
_MODE = 0o644


@contextmanager
def gpu_lock(clients: Sequence[WorkerClient], progress: Progress) -> Iterator[None]:
    """Hold the lock on the clients' GPU, if they use one. It is released however this process ends."""
    gpu = next(filter(None, (client.opened.gpu for client in clients)), None)
    descriptor = _open(LOCK_FOLDER / f"qsabench-gpu-{gpu}.lock") if gpu else None
    if descriptor is None:
        yield
        return
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # An idle worker would still hold GPU memory, and show up in the other run's warnings.
            for client in clients:
                client.stop()
            progress.say("Another qsabench run is using this GPU. Waiting for it to end.")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _open(path: Path) -> int | None:
    # Another user's file can be opened and locked, but in /tmp not with O_CREAT.
    for flags in (os.O_RDONLY, os.O_RDONLY | os.O_CREAT):
        with suppress(OSError):
            descriptor = os.open(path, flags | os.O_NOFOLLOW, _MODE)
            # A strict umask would keep other users from the lock.
            if flags & os.O_CREAT:
                with suppress(OSError):
                    os.fchmod(descriptor, _MODE)
            return descriptor
    return None
