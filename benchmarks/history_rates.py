"""How often a history of 20 commits marks the one that slowed a benchmark by 15%, and no other.

    python benchmarks/history_rates.py --real 10 --out results/cpu-history-rates.json

The slow commit is any but the first. Simulated results differ from run to run by the given noise, and with
`strays` one in twenty is also 10 to 50% slow. A real one is from `qsabench run` at its default settings,
of one benchmark with a control and one without.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import qsabench
from qsabench.machine.environment import describe_environment
from qsabench.result.history import PastRun, PastTrial, history_of

COMMITS, SLOWDOWN_PCT = 20, 15
BENCH = """
import os, qsabench
from workloads import chain, chain_input

@qsabench.benchmark()
def with_control():
    ours = chain(int(os.environ["EXTRA"]))
    return qsabench.Case(inputs=(chain_input(),), control=chain(0), candidates={"ours": ours})

@qsabench.benchmark()
def alone():
    return qsabench.Case(inputs=(chain_input(),), control=chain(int(os.environ["EXTRA"])))
"""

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


def real_marks(slow_from: int) -> dict[str, list[int]]:
    """The commits that `qsabench report` marks in each trial."""
    with tempfile.TemporaryDirectory() as scratch:

        def command(*words: str, extra: int = 0) -> str:
            variables = os.environ | {"EXTRA": str(extra), "PYTHONPATH": str(Path(__file__).resolve().parent)}
            full = [sys.executable, "-m", "qsabench", *words]
            return subprocess.run(
                full, cwd=scratch, env=variables, capture_output=True, text=True, check=True
            ).stdout

        Path(scratch, "bench.py").write_text(BENCH)
        Path(scratch, "runs").mkdir()
        for at in range(COMMITS):
            command(
                "run", "bench.py", "--out", f"runs/{at}.json", extra=SLOWDOWN_PCT if at >= slow_from else 0
            )
        (machine,) = json.loads(command("report", "runs", "--format", "json"))["machines"]
    found = {
        each["id"]: [int(Path(step["commit"]).stem) for step in each["steps"]] for each in machine["tracks"]
    }
    times = [[round(point["time_ms"], 3) for point in each["points"]] for each in machine["tracks"]]
    print(f"Slow from {slow_from}, marked {found}, times {times}", flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--simulated", type=int, default=1000, help="histories at each level of noise")
    parser.add_argument("--real", type=int, default=0, help="histories of real runs, a minute or two each")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()

    dice, rows = random.Random(0), []
    for noise in (0.005, 0.01, 0.02, 0.03, 0.05):
        for strays in (False, True):
            found = rates(simulated(noise, strays, dice), arguments.simulated, arguments.simulated, dice)
            rows.append({"noise_pct": 100 * noise, "strays": strays, **found})
    right = Counter[str]()
    for slow_from in (dice.randrange(1, COMMITS) for _ in range(arguments.real)):
        right.update({name: int(found == [slow_from]) for name, found in real_marks(slow_from).items()})
    rows += [{"real": name, "histories": arguments.real, "marked_it_alone": right[name]} for name in right]
    print(*map(json.dumps, rows), sep="\n")
    if arguments.out:
        environment = describe_environment(None).model_dump(exclude_none=True)
        arguments.out.write_text(json.dumps({"environment": environment, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
