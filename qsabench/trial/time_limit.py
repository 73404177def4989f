"""A time limit for a trial in the user's own process, where there is no worker to end."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from qsabench.checks.failure import fail


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise `Failed` if the block takes longer.

    A signal interrupts Python code and sleeps, in the main thread only. Elsewhere the block runs to its end.
    """
    if seconds is None:
        yield
        return
    timed_out = fail("error", f"The trial timed out after {seconds:g} s. If it is only slow, raise timeout.")

    def interrupt(*_: object) -> None:
        raise timed_out

    start = time.monotonic()
    # Another user of the alarm, such as a test runner with a limit of its own, gets it back afterwards.
    if in_main := threading.current_thread() is threading.main_thread():
        handler = signal.signal(signal.SIGALRM, interrupt)
        delay, interval = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        if in_main:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(
                signal.ITIMER_REAL, delay and max(start + delay - time.monotonic(), 1e-3), interval
            )
    if time.monotonic() - start > seconds:
        raise timed_out
