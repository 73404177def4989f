"""Starting a worker, exchanging lines with it, and finding out why it died."""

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
from traceback import FrameSummary

from qsabench.arrays import WORKER_VARIABLES
from qsabench.checks.failure import Failed, fail, last_frames, users_frames
from qsabench.result.trial import Origin
from qsabench.worker import last_attempt
from qsabench.worker.cleanup import CleanupShell

_PACKAGE = Path(__file__).parents[1]
_BOOT = _PACKAGE / "worker" / "boot.py"
_TRACER = "/clocks/device.py"
# While one of these is on the stack, the benchmark's work is running, even with no frame of its own.
_CALLERS = ("/checks/side.py", "/clocks/calls.py", "/worker/session.py")
_LAST_LINES = 8
_LONGEST_LINE = 400
# A print inside a timed function would otherwise bury the results.
_MOST_LINES_SHOWN = 20
_MORE = "(The benchmark printed more, which is not shown.)"
_UNEXPLAINED = "terminate called without an active exception"
_POLL_S = 0.5
_CAUSES: dict[int, str] = {
    signal.SIGSEGV: "crashed with a segmentation fault (SIGSEGV)",
    signal.SIGABRT: "aborted (SIGABRT)",
    signal.SIGKILL: "was killed (SIGKILL), which usually means that memory ran out",
}


@dataclass(frozen=True)
class Launch:
    """How to start a worker. With another `python`, the kernels are those of the qsabench there."""

    python: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    folder: Path | None = None
    show_output: Callable[[str], None] = lambda line: None
    while_waiting: Callable[[], None] = lambda: None
    # What earlier workers printed, which each new one would say again.
    shown: set[str] = field(default_factory=set)


class WorkerProcess:
    """A process group of its own, so that Ctrl-C reaches only the command, and closing ends all of it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._socket, theirs = socket.socketpair()
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the worker
        last_attempt.make_room(self._stacks.fileno())
        program = [launch.python or sys.executable, "-P", _BOOT, "theirs" if launch.python else "ours"]
        descriptors = [theirs.fileno(), self._stacks.fileno()]
        lent = (
            {"QSABENCH_LENT_PATH": os.pathsep.join(filter(os.path.isabs, sys.path))} if launch.python else {}
        )
        with theirs:
            self._process = subprocess.Popen(
                [*map(str, program), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                cwd=launch.folder,
                env={**WORKER_VARIABLES, **os.environ, "PYTHONUNBUFFERED": "1", **lent, **launch.environment},
                start_new_session=True,
            )
        self._cleanup = CleanupShell.of_process_group(self._process.pid)
        assert self._process.stdout
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.register(self._output, selectors.EVENT_READ)
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._partial_line = b""
        self._printed: list[str] = []
        self.closed = self.crashed_in_tracer = self._is_late = False
        # The side and input that it was trying when it was closed, if any.
        self.last_attempt: str | None = None

    def exchange(self, line: bytes, timeout: float) -> bytes:
        """The worker's answer. If it dies or takes too long, it is closed and `Failed` is raised."""
        self._last_lines.clear()
        deadline, received = time.monotonic() + timeout, bytearray()
        with contextlib.suppress(OSError):
            self._socket.sendall(line)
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
            else:
                self._launch.while_waiting()
        self._read_output()
        return bytes(received)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._cleanup.dismiss()
        self._process.wait()
        # The time of a whole request can run out in any attempt.
        self.last_attempt = last_attempt.noted(self._stacks.fileno(), only_if_overdue=self._is_late)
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
            if len(self._printed) <= _MOST_LINES_SHOWN:
                self._show(text if len(self._printed) < _MOST_LINES_SHOWN else _MORE)

    def _show(self, text: str) -> None:
        # Python's warnings name their file, which each side of a gate has in another folder.
        gist = re.sub(r"^.*:\d+: (?=\w*Warning: )", "", text)
        if gist not in self._launch.shown or gist in self._printed:
            self._printed.append(gist)
            self._launch.shown.add(gist)
            self._launch.show_output(text)

    def _timed_out(self, timeout: float) -> Failed:
        self._is_late = True
        # Ask where it is stuck. The answer is written at once, from a signal handler.
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.1)
        return self._ended(f"timed out after {timeout:g} s. If it is only slow, raise --timeout")

    def _died(self) -> Failed:
        try:
            code = self._process.wait(5)
        except subprocess.TimeoutExpired:
            return self._ended("closed its connection")
        if code >= 0:
            return self._ended(f"exited with code {code}")
        return self._ended(_CAUSES.get(-code, f"was ended by signal {-code} ({signal.strsignal(-code)})"))

    def _ended(self, cause: str) -> Failed:
        self._read_output()
        lines = [line for line in (*self._last_lines, self._partial_line.decode(errors="replace")) if line]
        self._stacks.seek(0)
        dump = re.findall(r'File "(.*)", line (\d+) in (.*)', self._stacks.read().decode(errors="replace"))
        stack = [FrameSummary(file, int(line), function, line="") for file, line, function in reversed(dump)]
        self.close()
        files, users = [frame.filename for frame in stack], users_frames(stack)
        traced = any(file.endswith(_TRACER) for file in files)
        self.crashed_in_tracer = traced and self._process.returncode in (-signal.SIGSEGV, -signal.SIGABRT)
        in_harness = stack and not users and not any(file.endswith(_CALLERS) for file in files)
        origin: Origin = "qsabench" if in_harness else "user"
        message = f"The worker {cause}." + ("\nIts last output:\n" + "\n".join(lines) if lines else "")
        if _UNEXPLAINED in lines:
            message += "\nOne cause of this is a custom kernel's output with a dimension of 2**31 or more."
        return fail("error", message, last_frames(stack if in_harness else users), origin)
