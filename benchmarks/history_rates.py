"""How often a history of 20 commits marks the one that slowed a benchmark by 15%, and no other.

    python benchmarks/history_rates.py --real 10 --out results/cpu-history-rates.json

The slow commit is any but the first. Simulated results differ from run to run by the given noise, and with
`strays` one in twenty is also 10 to 50% slow. A real result is a trial in this process, with `--budget`.
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path

from workloads import chain, chain_input

import qsabench
from qsabench.machine.environment import describe_environment
from qsabench.result.history import PastRun, PastTrial, history_of, quiet_ms

COMMITS, SLOWDOWN_PCT = 20, 15

# Measures a commit, given whether it is slow.
Measure = Callable[[bool], PastTrial]


def marks(measure: Measure, slow_from: int) -> list[int]:
    runs = [PastRun(str(at), qsabench.Result(), {"op": measure(at >= slow_from)}) for at in range(COMMITS)]
    return [int(step.commit) for step in history_of(runs).machines[0].tracks[0].steps]


def rates(measure: Measure, histories: int, unchanged: int, dice: random.Random) -> dict[str, int]:
    commits = [dice.randrange(1, COMMITS) for _ in range(histories)]
    return {
        "histories": histories,
        "marked_it_alone": sum(marks(measure, commit) == [commit] for commit in commits),
        "unchanged_histories": unchanged,
        "marked_an_unchanged_one": sum(bool(marks(measure, COMMITS)) for _ in range(unchanged)),
    }


def simulated(noise: float, strays: bool, dice: random.Random) -> Measure:
    def measure(is_slow: bool) -> PastTrial:
        ms = dice.lognormvariate(0, noise) * (1 + SLOWDOWN_PCT / 100 if is_slow else 1)
        if strays and dice.random() < 0.05:
            ms *= dice.uniform(1.1, 1.5)
        return PastTrial("ok", "wall", None, ms)

    return measure


def real(has_control: bool, budget: float) -> Measure:
    def measure(is_slow: bool) -> PastTrial:
        work = chain(SLOWDOWN_PCT if is_slow else 0)
        if has_control:
            return PastTrial.of(qsabench.measure(chain(0), work, chain_input(), budget=budget))
        return PastTrial(
            "ok", "wall", None, quiet_ms(qsabench.timeit(work, chain_input(), budget=budget).samples_ms)
        )

    return measure


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--simulated", type=int, default=1000, help="histories at each level of noise")
    parser.add_argument("--real", type=int, default=0, help="histories with a control, and without")
    parser.add_argument("--budget", type=float, default=3.0)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()

    dice, rows = random.Random(0), []
    for noise in (0.005, 0.01, 0.02, 0.03, 0.05):
        for strays in (False, True):
            found = rates(simulated(noise, strays, dice), arguments.simulated, arguments.simulated, dice)
            rows.append({"noise_pct": 100 * noise, "strays": strays, **found})
    for has_control in (True, False) if arguments.real else ():
        found = rates(real(has_control, arguments.budget), arguments.real, 0, dice)
        rows.append({"real": True, "has_control": has_control, "budget": arguments.budget, **found})
    print(*map(json.dumps, rows), sep="\n")
    if arguments.out:
        environment = describe_environment(None).model_dump(exclude_none=True)
        arguments.out.write_text(json.dumps({"environment": environment, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
