"""A time limit for Python code in this process."""

import ctypes
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupt(BaseException):
    """It passes the `except Exception` of the code that it interrupts."""


class TimedOut(Exception):
    """A block ran past its limit."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimedOut` if the block takes longer. Native code that never returns cannot be interrupted."""

    class Own(Interrupt):
        """Tells this block's interrupt from that of a block around it."""

    is_main = threading.current_thread() is threading.main_thread()
    try:
        with (_by_signal if is_main else _by_timer)(seconds, Own):
            yield
    except Own:
        raise TimedOut from None


@contextmanager
def _by_signal(seconds: float, interrupt: type[BaseException]) -> Iterator[None]:
    def ring(*_: object) -> None:
        raise interrupt

    # Another user of the alarm, such as a test runner with a limit of its own, gets it back afterwards.
    start, handler = time.monotonic(), signal.signal(signal.SIGALRM, ring)
    delay, interval = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, delay and max(start + delay - time.monotonic(), 1e-3), interval)


@contextmanager
def _by_timer(seconds: float, interrupt: type[BaseException]) -> Iterator[None]:
    """Signals reach only the main thread. Elsewhere a sleep runs to its end first."""
    arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(interrupt)
    timer = threading.Timer(seconds, ctypes.pythonapi.PyThreadState_SetAsyncExc, arguments)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
