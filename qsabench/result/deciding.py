"""Choosing the clock that gives a verdict, for a trial and for a gate alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qsabench.result.trial import Caution
from qsabench.result.warnings import ClocksDisagree
from qsabench.stats.estimate import Estimate
from qsabench.stats.verdict import Verdict

# A call is bound by the host when it takes this many times its GPU time in a queue.
_HOST_BOUND = 1.5


@dataclass(frozen=True)
class Seen:
    """What one clock found. `times_ms` are the two sides' medians. `is_far_slower` needs no verdict."""

    estimate: Estimate
    verdict: Verdict
    times_ms: Sequence[float]
    is_far_slower: bool = False


def is_host_bound(queued_ms: float, device_ms: float) -> bool:
    return queued_ms > _HOST_BOUND * device_ms


def deciding_clock(by_clock: Mapping[str, Seen], asked: str = "auto") -> str:
    """The device clock is the sharper, but a loop pays queued time. So that decides wherever it differs.

    Where a side is bound by the host, a quicker kernel says nothing of the loop: a gain must show in the
    queue.
    """
    if asked != "auto":
        return asked
    device, queued = by_clock.get("device"), by_clock.get("queued")
    if not (device and queued):
        return "queued" if queued else next(iter(by_clock))
    if queued.is_far_slower and device.verdict != "slower":
        return "queued"
    fits_device = queued.estimate.low <= device.estimate.log_speedup <= queued.estimate.high
    is_in_doubt = device.verdict == "faster" and any(map(is_host_bound, queued.times_ms, device.times_ms))
    stands_in = queued.verdict == "inconclusive" and fits_device and not is_in_doubt
    return "device" if queued.verdict == device.verdict or stands_in else "queued"


def clocks_disagree(verdicts: Mapping[str, Verdict | None], deciding: str) -> list[Caution]:
    """A warning if the device clock and a loop's, or else wall time, have opposed verdicts."""
    host = "queued" if "queued" in verdicts else "wall"
    by_device, by_host = verdicts.get("device"), verdicts.get(host)
    if not by_device or not by_host or by_device == by_host or "inconclusive" in (by_device, by_host):
        return []
    return [ClocksDisagree(by_device=by_device, host=host, by_host=by_host, deciding=deciding)]
