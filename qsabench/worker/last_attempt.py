"""Which side and input a worker is trying, noted where the command can still read it after a crash.

It stands at the start of the file that gets the worker's stack when it crashes.
"""

import faulthandler
import os
import time

_NAME_BYTES = 64
# Native code cannot be interrupted, and may be compiling. After this much longer, the worker ends itself.
_GRACE_S = 90.0


def make_room(descriptor: int) -> None:
    os.write(descriptor, b" " * _NAME_BYTES + b"\n")


def note(descriptor: int, name: str | None, seconds: float) -> None:
    os.pwrite(descriptor, (f"{name} {time.time() + seconds}" if name else "").ljust(_NAME_BYTES).encode(), 0)
    if name:
        faulthandler.dump_traceback_later(seconds + _GRACE_S, file=descriptor, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def noted(descriptor: int, only_if_overdue: bool) -> str | None:
    name, _, due = os.pread(descriptor, _NAME_BYTES, 0).decode().strip().partition(" ")
    return name if name and (not only_if_overdue or float(due) < time.time()) else None
