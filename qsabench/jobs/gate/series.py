"""One arm's samples on both sides of a gate, by each clock. The trials of a case share the control's."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from qsabench.result.comparison import ArmChange, percent_change
from qsabench.result.deciding import Seen, clocks_disagree, deciding_clock
from qsabench.result.trial import Caution
from qsabench.result.warnings import Stalls
from qsabench.stats.estimate import in_blocks
from qsabench.stats.pairs import Evidence
from qsabench.stats.verdict import hides_stalls, suspects_stalls

Revision = Literal["base", "head"]
REVISIONS: tuple[Revision, Revision] = ("base", "head")
# A row shows its most telling arm. An unchanged control is often inconclusive, which must not hide a
# candidate's gain, unless it may be a slowdown.
_MOST_TELLING_FIRST = ("slower", "far slower", "in doubt", "faster", "inconclusive", "same")


@dataclass
class Series:
    """One arm's evidence by each clock.

    `rivals` is the number of arms in the whole gate. `last_pair` has each clock's latest pair.
    """

    threshold: float
    strict: bool
    most_pairs: int
    rivals: int = 1
    last_pair: dict[str, int] = field(default_factory=dict)
    _evidence: dict[str, Evidence] = field(default_factory=dict)
    _samples: dict[tuple[str, Revision], list[float]] = field(default_factory=dict)

    def wants(self, clock: str, pair: int) -> bool:
        settled = clock in self._evidence and self._evidence[clock].is_settled
        return self.last_pair.get(clock) != pair and not settled

    def suspects_stalls(self, clock: str) -> bool:
        return clock in self._evidence and suspects_stalls(self._evidence[clock].estimate, self.threshold)

    def add(
        self, clock: str, clocks: int, pair: int, times: Mapping[Revision, list[float]], tick: float
    ) -> None:
        """One pair's samples by one of so many `clocks`."""
        fresh = Evidence(self.threshold, self.strict, self.most_pairs, self.rivals * clocks)
        evidence, self.last_pair[clock] = self._evidence.setdefault(clock, fresh), pair
        evidence.floor = tick / statistics.median(times["base"])
        evidence.add(in_blocks(times["base"]), in_blocks(times["head"]))
        for name in REVISIONS:
            self._samples.setdefault((clock, name), []).extend(times[name])

    @property
    def clock(self) -> str:
        """The name of the clock that decides."""
        by_clock = {
            clock: Seen(
                each.estimate, each.verdict, [self._ms(clock, x) for x in REVISIONS], each.is_far_slower
            )
            for clock, each in self._evidence.items()
        }
        return deciding_clock(by_clock)

    @property
    def is_settled(self) -> bool:
        return all(evidence.is_settled for evidence in self._evidence.values())

    @property
    def is_slower(self) -> bool:
        return self._evidence[self.clock].verdict == "slower"

    def change(self) -> ArmChange:
        clock = self.clock
        evidence, found = self._evidence[clock], self._evidence[clock].estimate
        change, interval = percent_change(found)
        return ArmChange(
            verdict=evidence.verdict,
            clock=clock,
            change_pct=change,
            change_ci=interval,
            base_ms=self._ms(clock, "base"),
            head_ms=self._ms(clock, "head"),
            pair_changes_pct=[100 * math.expm1(-value) for value in evidence.values],
            estimator=found.estimator,
        )

    def rank(self) -> tuple[int, float]:
        """Lower for an arm that says more about the trial."""
        evidence = self._evidence[self.clock]
        word: str = evidence.verdict
        if word == "inconclusive" and evidence.is_far_slower:
            word = "far slower"
        elif word == "inconclusive" and (self.strict or evidence.may_be_slower):
            word = "in doubt"
        return _MOST_TELLING_FIRST.index(word), -abs(evidence.estimate.log_speedup)

    def warnings(self) -> list[Caution]:
        clock, verdicts = self.clock, {name: each.verdict for name, each in self._evidence.items()}
        stalls = [Stalls()] if hides_stalls(self._evidence[clock].estimate, self.threshold) else []
        return [*stalls, *clocks_disagree(verdicts, clock)]

    def _ms(self, clock: str, revision: Revision) -> float:
        return statistics.median(self._samples[clock, revision])
