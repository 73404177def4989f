"""Keeping a process's threads on one core while it is timed."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Among the fields of /proc's `stat` that follow the process's name.
_LAST_CORE = 36
# Handing work to a second thread, as MLX's CPU back end does, overlaps a little without being parallel work.
_SEVERAL_CORES = 1.25
_STRETCHES, _STRETCH_S = 3, 0.01
_BUSY_THREAD_NS = 3_000_000


@contextmanager
def on_one_core(core: int | None = None) -> Iterator[None]:
    """Keep all of this process's threads on one core.

    MLX's CPU back end hands each call to a second thread, and cores differ in speed from moment to moment.
    By default the core is the one that the system has chosen, so two runs do not crowd onto one. Only Linux
    can do this.
    """
    stat = Path("/proc/thread-self/stat")
    if sys.platform != "linux" or not stat.exists():
        yield
        return
    allowed, policy = os.sched_getaffinity(0), os.sched_getscheduler(0)
    core = int(stat.read_bytes().rpartition(b")")[2].split()[_LAST_CORE]) if core is None else core
    # Under the usual policy a woken thread takes the core at once. The number of such switches then makes up
    # part of a call's time, and hides part of a change in its work.
    _move_threads({core}, os.SCHED_BATCH if policy == os.SCHED_OTHER else policy)
    try:
        yield
    finally:
        _move_threads(allowed, policy)


def shared_core() -> int | None:
    """A core for several processes to take turns on."""
    return max(os.sched_getaffinity(0)) if sys.platform == "linux" else None


def uses_several_cores(call: Callable[[], object]) -> bool:
    """Whether `call` takes more processor time than one core has, in the best of a few stretches.

    Sharing the work among several other threads counts too, since the other cores may be busy just now.
    """
    before = _other_threads_ns()
    for _ in range(_STRETCHES):
        start, processor = time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - start) < _STRETCH_S:
            call()
        if time.process_time() - processor > _SEVERAL_CORES * elapsed:
            return True
        if elapsed > _STRETCHES * _STRETCH_S:
            break
    spent = sorted(ns - before.get(thread, 0) for thread, ns in _other_threads_ns().items())
    return len(spent) > 1 and spent[-2] > max(spent[-1] / 3, _BUSY_THREAD_NS)


def _other_threads_ns() -> dict[str, int]:
    """The processor time of each thread but this one. Only Linux says."""
    found = {}
    for stat in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            found[stat.parent.name] = int(stat.read_bytes().split()[0])
    found.pop(str(threading.get_native_id()), None)
    return found


def _move_threads(cores: set[int], policy: int) -> None:
    for thread in Path("/proc/self/task").iterdir():
        # It may have ended, or a sandbox may forbid this.
        with suppress(OSError):
            os.sched_setaffinity(int(thread.name), cores)
            os.sched_setscheduler(int(thread.name), policy, os.sched_getparam(int(thread.name)))
