"""Whether ending early on a plain gap changes the verdicts' error rates, on simulated times.

    python benchmarks/early_stop_rates.py --out results/cpu-early-stop-rates.json

The real sampling loop and statistics run on a scripted clock, with the early end and without it. A verdict is
wrong if it is `faster` or `slower` and the ratio of the true mean times is not on that side of 1.
"""

import argparse
import json
import math
import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from qsabench.clocks.wall import Reading
from qsabench.result.derive import judged
from qsabench.result.settings import Settings
from qsabench.trial.sampling import sample_blocks


@dataclass(frozen=True)
class World:
    """The candidate is `speedup` times as quick. A stall in every `period` calls makes it the slower."""

    control_ms: float
    speedup: float
    noise: float
    interruptions: float = 0.0
    period: int = 0
    is_periodic: bool = False

    @property
    def stall_ms(self) -> float:
        return 2 * self.control_ms * self.period

    @property
    def true_speedup(self) -> float:
        return self.control_ms / (
            self.control_ms / self.speedup + (2 * self.control_ms if self.period else 0)
        )


class Scripted:
    """A timer that is its own clock."""

    tick_ms = batch_seconds = 0.0

    def __init__(self, world: World, seed: int) -> None:
        self.clock, self._world, self._now = self, world, 0.0
        # Each side meets the same luck, in whatever order the two are sampled.
        self._dice = {side: random.Random(f"{world} {side} {seed}") for side in ("control", "candidate")}
        self._calls = self._dice["candidate"].randrange(world.period or 1)

    def seconds(self) -> float:
        return self._now

    def sample_each(self, sides: Sequence[str]) -> list[Reading]:
        return [Reading(ms, ms) for ms in map(self._ms, sides)]

    def _ms(self, side: str) -> float:
        world, dice = self._world, self._dice[side]
        ms = (
            world.control_ms
            / (world.speedup if side == "candidate" else 1)
            * dice.lognormvariate(0, world.noise)
        )
        if dice.random() < world.interruptions:
            ms *= 1 + dice.expovariate(1)
        if side == "candidate" and world.period:
            self._calls += 1
            if (self._calls if world.is_periodic else dice.randrange(world.period)) % world.period == 0:
                ms += world.stall_ms
        self._now += ms / 1e3
        return ms


WORLDS = [
    *(World(100, speedup, noise) for speedup in (1, 1.05, 3.3, 10, 0.1) for noise in (0.005, 0.03)),
    *(World(ms, speedup, 0.02, interruptions=0.1) for ms in (5, 100) for speedup in (1, 10)),
    *(
        World(ms, 10, 0.01, period=period, is_periodic=is_periodic)
        for ms, period in ((100, 12), (100, 40), (5, 20), (5, 100))
        for is_periodic in (False, True)
    ),
]


def rates(world: World, trials: int, ends_early: bool) -> dict[str, float]:
    wrong = undecided = missed = 0
    seconds, settings, truth = 0.0, Settings(), math.log(world.true_speedup)
    works: Any = {side: side for side in ("control", "candidate")}
    with nullcontext() if ends_early else patch("qsabench.trial.sampling._ends_early", lambda *_: False):
        for seed in range(trials):
            timer: Any = Scripted(world, seed)
            taken = sample_blocks(timer, works, settings, random.Random(f"order {seed}"))
            found = judged(taken.ms("control"), taken.ms("candidate"), 0, None, settings.threshold)
            wrong += (found.verdict == "faster" and truth <= 0) or (found.verdict == "slower" and truth >= 0)
            undecided += found.verdict == "inconclusive"
            missed += not found.estimate.low <= truth <= found.estimate.high
            seconds += taken.seconds
    counts = {"wrong": wrong, "inconclusive": undecided, "interval_missed": missed}
    return counts | {"mean_seconds": round(seconds / trials, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()

    rows = []
    for world in WORLDS:
        full, early = (rates(world, arguments.trials, ends_early) for ends_early in (False, True))
        rows.append({**asdict(world), "without": full, "with": early})
        print(*asdict(world).values(), "|", *(f"{name} {full[name]} -> {early[name]}" for name in full))
    if arguments.out:
        arguments.out.write_text(json.dumps({"trials": arguments.trials, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
