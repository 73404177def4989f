"""One side of a trial, and the ways in which it can end the trial."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from qsabench.arrays import is_array
from qsabench.base.errors import describe
from qsabench.base.privacy import scrub
from qsabench.case.case import Skip
from qsabench.result.trial import Status, Trial
from qsabench.timing.calls import call_once, finish, timed_call
from qsabench.timing.clocks import Clock
from qsabench.timing.inputs import Inputs, snapshot
from qsabench.timing.tree import NothingToEvaluate, output_leaves

Leaves = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
_LONGEST_ERROR = 4000


class Failure(Exception):
    """Ends a trial with a status other than `ok`."""

    def __init__(self, status: Status, message: str, detail: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = scrub(message[:_LONGEST_ERROR])
        self.detail = detail and scrub(detail)

    def ending(self, trial: Trial) -> Trial:
        update = {"status": self.status, "error": self.message, "error_detail": self.detail}
        return trial.model_copy(update=update)


@contextmanager
def users_code(who: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn what the block raises into a `Failure`, except `passing`. `who` reads like "control"."""
    try:
        yield
    except (Failure, KeyboardInterrupt):
        raise
    except passing:
        raise
    except Skip as reason:
        raise Failure("skipped", str(reason) or "No reason was given.") from None
    except NothingToEvaluate as what:
        advice = "Return arrays, or tuples, lists, dicts or dataclasses of them."
        raise Failure("invalid", f"The {who} returned {what}. {advice}") from None
    except BaseException as error:  # sys.exit in a candidate is that trial's error too.
        lead = "" if who == "candidate" else f"The {who} raised "
        raise Failure("error", lead + describe(error), locate(error)) from error


def locate(error: BaseException) -> str | None:
    """The last frames of `error` outside the harness, without their folders."""
    frames = [
        f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}: {frame.line or ''}".rstrip(": ")
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_PACKAGE)
        and not frame.filename.startswith("<frozen")
        and Path(frame.filename).name != "contextlib.py"
    ]
    return "\n".join(frames[-3:]) or None


class Arm:
    """A control or candidate after its first call, whose outputs are kept as `first`."""

    def __init__(
        self, who: str, fn: Callable[..., Any], inputs: Inputs, view: Callable[[Any], Any] | None, wall: Clock
    ) -> None:
        self.who, self._fn, self._inputs, self._view = who, fn, inputs, view
        start = wall.seconds()
        self.example = self.run()
        self.first_call_ms = (wall.seconds() - start) * 1e3
        if inputs.are_changed():
            raise changed_inputs(who)
        self.raw_leaves = output_leaves(self.example)
        self.first = self.compared(self.example)
        self.call = timed_call(fn, inputs.values, self.example)

    def run(self) -> Any:
        """One untimed call's outputs, evaluated."""
        with users_code(self.who):
            return call_once(self._fn, self._inputs.values)

    def compared(self, outputs: Any) -> Leaves:
        """What is compared of `outputs`. It is a copy, since a function may reuse its output buffer."""
        with users_code("view"):
            found = output_leaves(self._view(outputs) if self._view else outputs)
            finish(found.values())
        return {path: snapshot(leaf) if is_array(leaf) else leaf for path, leaf in found.items()}


def changed_inputs(who: str) -> Failure:
    return Failure(
        "invalid",
        f"The {who} changed its inputs, so later calls do other work. Write to a new array, and keep "
        "output buffers out of `inputs`.",
    )
