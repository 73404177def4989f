"""Starting a worker, asking it things, and finding out why it died."""

import contextlib
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_json

from qsabench.base.errors import InputError
from qsabench.base.privacy import scrub
from qsabench.runner.guardian import Guardian
from qsabench.runner.messages import Reply

_PACKAGE = Path(__file__).parents[1]
_BOOT = _PACKAGE / "runner" / "worker" / "boot.py"
_TRACER = "/timing/cupti.py"
_LAST_LINES = 8
_LONGEST_LINE = 400
# A print inside a timed function would otherwise bury the results.
_MOST_LINES_SHOWN = 20
_POLL_S = 0.5
_CAUSES: dict[int, str] = {
    signal.SIGSEGV: "crashed with a segmentation fault (SIGSEGV)",
    signal.SIGABRT: "aborted (SIGABRT)",
    signal.SIGKILL: "was killed (SIGKILL), which usually means that memory ran out",
}


class WorkerDied(Exception):
    """`message` has the cause and the last output, and `detail` the user's frames that were running.

    `traced` says that it was a segmentation fault while the device clock was running.
    """

    def __init__(self, message: str, detail: str | None, traced: bool = False) -> None:
        super().__init__(message)
        self.message, self.detail, self.traced = message, detail, traced


@dataclass(frozen=True)
class Launch:
    """How to start a worker. With another `python`, it runs the qsabench that is installed there.

    With `cores`, it imports its libraries on the first and then moves to the second.
    """

    python: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    cores: tuple[int, ...] = ()
    show_output: Callable[[str], None] = lambda line: None


class Worker:
    """A process group of its own, so that Ctrl-C reaches only the command, and closing ends all of it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._socket, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the worker
        program = [launch.python, "-P", "-m", "qsabench.runner.worker.boot"]
        if launch.python is None:
            program = [sys.executable, "-P", str(_BOOT)]
        descriptors = [theirs.fileno(), self._stacks.fileno()]
        with theirs:
            self._process = subprocess.Popen(
                [*map(str, program), *map(str, descriptors), *map(str, launch.cores)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                cwd=launch.folder,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **launch.environment},
                start_new_session=True,
            )
        self._guardian = Guardian.of_process_group(self._process.pid)
        assert self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.register(self._output, selectors.EVENT_READ)
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._partial_line = b""
        self._lines_seen = 0
        self.closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def ask(self, operation: str, timeout: float, **arguments: Any) -> Any:
        """The worker's answer. If it dies or takes too long, it is closed and `WorkerDied` is raised."""
        self._last_lines.clear()
        deadline, received = time.monotonic() + timeout, bytearray()
        with contextlib.suppress(OSError):
            self._socket.sendall(to_json([operation, arguments]) + b"\n")
        while not received.endswith(b"\n"):
            left = deadline - time.monotonic()
            ready = [key.fileobj for key, _ in self._selector.select(min(left, _POLL_S))]
            if self._output in ready:
                self._read_output()
            if self._socket in ready:
                if not (data := self._receive()):
                    raise self._died()
                received += data
            # A child that the worker forked can hold the socket open after the worker is gone.
            elif self._process.poll() is not None:
                raise self._died()
            # Only after one more look: under Ctrl-Z the worker goes on, and may have answered long ago.
            elif left <= 0:
                raise self._timed_out(timeout)
        self._read_output()
        reply = Reply.model_validate_json(received)
        if reply.input_error is not None:
            raise InputError(reply.input_error)
        return reply.value

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._guardian.dismiss()
        self._process.wait()
        for resource in (self._selector, self._socket, self._output, self._stacks):
            resource.close()

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(2**20)
        except ConnectionError:
            return b""

    def _read_output(self) -> None:
        try:
            data = os.read(self._output.fileno(), 2**20)
        except BlockingIOError:
            return
        if not data:
            with contextlib.suppress(KeyError):
                self._selector.unregister(self._output)
        *lines, rest = (self._partial_line + data).split(b"\n")
        self._partial_line = rest[-_LONGEST_LINE:]
        for line in lines:
            text = line[:_LONGEST_LINE].decode(errors="replace").rstrip()
            self._last_lines.append(text)
            self._lines_seen += 1
            if self._lines_seen <= _MOST_LINES_SHOWN:
                self._launch.show_output(text)
            elif self._lines_seen == _MOST_LINES_SHOWN + 1:
                self._launch.show_output("(The benchmark printed more, which is not shown.)")

    def _timed_out(self, timeout: float) -> WorkerDied:
        # Ask where it is stuck. The answer is written at once, from a signal handler.
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.1)
        return self._ended(f"timed out after {timeout:g} s. If it is only slow, raise --timeout")

    def _died(self) -> WorkerDied:
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return self._ended("closed its connection")
        if code >= 0:
            return self._ended(f"exited with code {code}")
        return self._ended(_CAUSES.get(-code, f"was ended by signal {-code} ({signal.strsignal(-code)})"))

    def _ended(self, cause: str) -> WorkerDied:
        self._read_output()
        lines = [line for line in (*self._last_lines, self._partial_line.decode(errors="replace")) if line]
        self._stacks.seek(0)
        stack = re.findall(r'File "(.*)", line (\d+) in (.*)', self._stacks.read().decode(errors="replace"))
        frames = [
            f"{Path(file).name}:{line} in {function}"
            for file, line, function in stack
            if not Path(file).is_relative_to(_PACKAGE) and not re.search(r"^<|/contextlib\.py$", file)
        ]
        self.close()
        traced = self._process.returncode == -signal.SIGSEGV and any(
            file.endswith(_TRACER) for file, *_ in stack
        )
        message = f"The worker {cause}." + ("\nIts last output:\n" + "\n".join(lines) if lines else "")
        return WorkerDied(scrub(message), scrub("\n".join(reversed(frames[:3]))) or None, traced)
