"""The one record of why work did not succeed: an exception, a wrong output, a crash or a hang."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsabench.arrays.mlx_kernel_call import refused_kernel_call
from qsabench.arrays.walk import NothingToEvaluate
from qsabench.base.errors import InputError, describe
from qsabench.base.privacy import scrub
from qsabench.case.case import Skip
from qsabench.checks.numerics import Numerics
from qsabench.checks.time_limit import Interrupt
from qsabench.result.trial import Arm, Counterexample, Origin, Status, Trial

_PACKAGE = Path(__file__).parents[1]
_LONGEST_MESSAGE = 4000
_FRAMES_SHOWN = 3
# What pytest and unittest raise for `Skip`.
_TESTS_SKIPS = ("Skipped", "SkipTest")


@dataclass(frozen=True)
class Failure:
    """`detail` has the last frames that were running, and `origin` says whose code is at fault.

    A mismatch has its `numerics` and their `limits`, and as its `counterexample` the name of the input.
    """

    status: Status
    message: str
    detail: str | None = None
    origin: Origin = "user"
    numerics: Numerics | None = None
    counterexample: str | None = None
    limits: dict[str, Any] | None = None

    @classmethod
    def of(cls, trial: Trial) -> "Failure":
        return cls(trial.status, trial.error or "", trial.error_detail, trial.error_origin or "user")

    def ending(self, trial: Trial) -> Trial:
        """`trial`, ended by this failure."""
        update: dict[str, object] = {"status": self.status, "error": self.message}
        update |= {"error_detail": self.detail, "error_origin": self.origin}
        if self.numerics:
            update |= self.numerics.stored()
            update |= {side: Arm(reference_error=x) for side, x in self.numerics.reference_errors.items()}
        if self.limits:
            update["limits"] = self.limits
        if self.counterexample:
            update["counterexample"] = Counterexample(input=self.counterexample)
        return trial.model_copy(update=update)


class Failed(Exception):
    """Carries a `Failure` up to the code that reports it, across the process boundary too."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def fail(
    status: Status,
    message: str,
    detail: str | None = None,
    origin: Origin = "user",
    numerics: Numerics | None = None,
    counterexample: str | None = None,
    limits: dict[str, Any] | None = None,
) -> Failed:
    """The exception to raise, with its text made fit to publish."""
    message, detail = scrub(message[:_LONGEST_MESSAGE]), detail and scrub(detail)
    return Failed(
        Failure(status, message, detail, origin, numerics, counterexample and scrub(counterexample), limits)
    )


@contextmanager
def users_code(who: str, passing: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Turn what the block raises into `Failed`, except `passing`. `who` reads like "control"."""
    try:
        yield
    except (Failed, KeyboardInterrupt, Interrupt):
        raise
    except passing:
        raise
    except NothingToEvaluate as what:
        advice = "Return arrays, or containers or plain objects of them."
        raise fail("invalid", f"The {who} returned {what}. {advice}") from None
    except BaseException as error:  # sys.exit in a candidate is that trial's error too.
        if isinstance(error, Skip) or type(error).__name__ in _TESTS_SKIPS:
            raise fail("skipped", str(error) or "No reason was given.") from None
        lead = "" if who == "candidate" else f"The {who} raised "
        raise fail("error", lead + (refused_kernel_call(error) or describe(error)), locate(error)) from error


@contextmanager
def own_code() -> Iterator[None]:
    """Turn an exception that the harness did not expect into `Failed`, as the harness's own fault."""
    try:
        yield
    except (Failed, InputError):
        raise
    except Exception as error:
        where = last_frames(traceback.extract_tb(error.__traceback__))
        raise fail("error", f"qsabench itself raised {describe(error)}", where, "qsabench") from error


def locate(error: BaseException) -> str | None:
    """The last of the user's frames in the traceback of `error`."""
    return last_frames(users_frames(traceback.extract_tb(error.__traceback__)))


def users_frames(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [
        frame
        for frame in frames
        if not Path(frame.filename).is_relative_to(_PACKAGE)
        and not frame.filename.startswith("<")
        and Path(frame.filename).name != "contextlib.py"
    ]


def last_frames(frames: list[traceback.FrameSummary]) -> str | None:
    """One line for each, without its folder."""
    lines = [
        f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}: {frame.line or ''}".rstrip(": ")
        for frame in frames[-_FRAMES_SHOWN:]
    ]
    return "\n".join(lines) or None
