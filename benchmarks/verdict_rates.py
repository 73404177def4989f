"""How often a verdict is wrong beside busy processes, on pairs whose true difference is known.

    python benchmarks/verdict_rates.py --out results/cpu-verdict-rates.json

The threshold and the stopping rule are the defaults. So is the budget, unless the pairs would then overrun
--seconds: a pair gets at most its share of the time that is left, and `cut_short` counts those that used
all of a smaller budget. Half of the changed pairs have the extra work on the control's side.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from machine_load import busy_processes
from workloads import chain, chain_input

import qsabench
from qsabench.result.settings import Settings
from qsabench.timing.environment import describe_environment

TRUE_CHANGE_PCT = 5
DEFAULTS = Settings()
# The rest of a pair's share is for checking and warming up.
SAMPLING_SHARE = 0.9
SHORTEST_BUDGET_S = 0.2
EXTRA_STEPS = {"same": (0, 0), "slower": (0, TRUE_CHANGE_PCT), "faster": (TRUE_CHANGE_PCT, 0)}


class Outcome(NamedTuple):
    truth: str
    verdict: str
    speedup: float
    blocks: int
    cut_short: bool


def measure_pairs(truths: list[str], seconds: float) -> list[Outcome]:
    outcomes, end = [], time.monotonic() + seconds
    for seed, truth in enumerate(truths):
        share = SAMPLING_SHARE * (end - time.monotonic()) / (len(truths) - seed)
        budget = min(max(share, SHORTEST_BUDGET_S), DEFAULTS.budget)
        trial = qsabench.measure(*map(chain, EXTRA_STEPS[truth]), chain_input(), budget=budget, seed=seed)
        assert trial.verdict and trial.speedup and trial.sampling_seconds, trial.error
        cut_short = budget < DEFAULTS.budget and trial.sampling_seconds > 0.95 * budget
        outcomes.append(Outcome(truth, trial.verdict, trial.speedup, trial.blocks, cut_short))
    return outcomes


def summary(outcomes: list[Outcome]) -> dict[str, Any]:
    return {
        "pairs": len(outcomes),
        "verdicts": Counter(each.verdict for each in outcomes),
        "median_blocks": statistics.median(each.blocks for each in outcomes),
        "cut_short": sum(each.cut_short for each in outcomes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--identical", type=int, default=200)
    parser.add_argument("--changed", type=int, default=100)
    parser.add_argument("--busy", type=int, default=2, help="busy processes beside the pairs")
    parser.add_argument("--seconds", type=float, default=360, help="the time for all pairs")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    truths = ["same"] * arguments.identical + [("slower", "faster")[n % 2] for n in range(arguments.changed)]
    random.Random(0).shuffle(truths)
    start = time.monotonic()
    with busy_processes(arguments.busy):
        outcomes = measure_pairs(truths, arguments.seconds)
    identical = [each for each in outcomes if each.truth == "same"]
    changed = [each for each in outcomes if each.truth != "same"]
    record = {
        "busy_processes": arguments.busy,
        "threshold_pct": DEFAULTS.threshold,
        "true_change_pct": TRUE_CHANGE_PCT,
        "seconds": time.monotonic() - start,
        "identical": summary(identical)
        | {"false_alarms": sum(each.verdict in ("faster", "slower") for each in identical)},
        "changed": summary(changed)
        | {
            "found": sum(each.verdict == each.truth for each in changed),
            "wrong_sign": sum({each.verdict, each.truth} == {"faster", "slower"} for each in changed),
        },
    }
    print(json.dumps(record, indent=1))
    environment = describe_environment(None).model_dump(exclude_none=True)
    record["speedups"] = {
        truth: [each.speedup for each in outcomes if each.truth == truth] for truth in EXTRA_STEPS
    }
    arguments.out.write_text(json.dumps({"environment": environment, **record}, indent=1) + "\n")


if __name__ == "__main__":
    main()
