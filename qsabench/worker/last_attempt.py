"""Which side and input a worker is trying, noted where the command can still read it after a crash.

It stands at the start of the file that gets the worker's stack when it crashes.
"""

import faulthandler
import os

_NAME_BYTES = 64
# Native code cannot be interrupted, and may be compiling. After this much longer, the worker ends itself.
_GRACE_S = 90.0


def make_room(descriptor: int) -> None:
    os.write(descriptor, b" " * _NAME_BYTES + b"\n")


def note(descriptor: int, name: str | None, seconds: float) -> None:
    os.pwrite(descriptor, (name or "").ljust(_NAME_BYTES).encode(), 0)
    if name:
        faulthandler.dump_traceback_later(seconds + _GRACE_S, file=descriptor, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def noted(descriptor: int) -> str | None:
    return os.pread(descriptor, _NAME_BYTES, 0).decode().strip() or None
