"""How often a verdict is wrong beside busy processes, on pairs whose true difference is known.

    python benchmarks/verdict_rates.py --out results/cpu-verdict-rates.json

The threshold, the budget and the stopping rule are the defaults, so it takes about 15 minutes. Half of the
changed pairs have the extra work on the control's side.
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
from qsabench.machine.environment import describe_environment
from qsabench.result.settings import Settings

TRUE_CHANGE_PCT = 5
DEFAULTS = Settings()
EXTRA_STEPS = {"same": (0, 0), "slower": (0, TRUE_CHANGE_PCT), "faster": (TRUE_CHANGE_PCT, 0)}


class Outcome(NamedTuple):
    truth: str
    verdict: str
    speedup: float | None
    blocks: int


def measure_pairs(truths: list[str], one_core: bool) -> list[Outcome]:
    outcomes = []
    for seed, truth in enumerate(truths):
        trial = qsabench.measure(*map(chain, EXTRA_STEPS[truth]), chain_input(), one_core=one_core, seed=seed)
        outcomes.append(Outcome(truth, trial.verdict or trial.status, trial.speedup, trial.blocks))
    return outcomes


def summary(outcomes: list[Outcome]) -> dict[str, Any]:
    return {
        "pairs": len(outcomes),
        "verdicts": Counter(each.verdict for each in outcomes),
        "median_blocks": statistics.median(each.blocks for each in outcomes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--identical", type=int, default=200)
    parser.add_argument("--changed", type=int, default=60)
    parser.add_argument("--busy", type=int, default=2, help="busy processes beside the pairs")
    parser.add_argument("--one-core", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    truths = ["same"] * arguments.identical + [("slower", "faster")[n % 2] for n in range(arguments.changed)]
    random.Random(0).shuffle(truths)
    start = time.monotonic()
    with busy_processes(arguments.busy):
        outcomes = measure_pairs(truths, arguments.one_core)
    identical = [each for each in outcomes if each.truth == "same"]
    changed = [each for each in outcomes if each.truth != "same"]
    record = {
        "busy_processes": arguments.busy,
        "one_core": arguments.one_core,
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
