"""qsabench's verdicts against the truth: each pair is also timed in a plain long loop.

    python benchmarks/loop_agreement.py --out results/cpu-loop-agreement.json

The loop knows nothing of the harness. It calls one side over and over, submits each result, and waits at the
end. Where a cache is updated in place it waits after every step, as a decoding loop does for its token. The
sides take turns in stretches, so that the machine's drift cancels, and the median ratio is the truth. The
loop and qsabench take turns too, since a machine's load changes what a wait costs. Each figure is a median
over the turns.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

from loop_pairs import LoopPair, pairs_for

import qsabench
from qsabench.machine.backend import active_backend
from qsabench.machine.environment import describe_environment
from qsabench.result.settings import Settings

ROUNDS, STRETCH_S = 3, 0.05
# A loop's ratio within this share of 1 has no sign: that is about its own noise.
NO_CHANGE = 0.03


def loop_seconds(pair: LoopPair, side: qsabench.Candidate, runs: int) -> float:
    """The time of one call, over `runs` times the pair's steps."""
    make_state = side.state or pair.state
    states = [(make_state(),) if make_state else () for _ in range(runs)]
    pair.wait(states)
    start = time.perf_counter()
    for state in states:
        for _ in range(pair.steps):
            pair.submit((side.fn(*pair.inputs, *state), state))
    pair.wait(())
    return (time.perf_counter() - start) / (runs * pair.steps)


def loop_times(pair: LoopPair) -> tuple[float, float, float]:
    """The control's and the candidate's milliseconds, and the speedup."""
    sides = pair.control, pair.candidate
    runs = [
        max(2, int(STRETCH_S / min(loop_seconds(pair, side, 2) for _ in "123") / pair.steps))
        for side in sides
    ]
    runs = [min(count, 8) if pair.state and pair.steps > 1 else count for count in runs]
    rounds = []
    for _ in range(ROUNDS):
        a, b, c, d = (loop_seconds(pair, sides[at], runs[at]) for at in (0, 1, 1, 0))
        rounds.append((500 * (a + d), 500 * (b + c), (a + d) / (b + c)))
    control, candidate, speedup = map(statistics.median, zip(*rounds, strict=True))
    return control, candidate, speedup


def row_of(name: str, pair: LoopPair, budget: float, turns: int) -> dict[str, Any]:
    options = {"state": pair.state, "steps": pair.steps, "budget": budget}
    loops, trials = [], []
    for seed in range(turns):
        loops.append(loop_times(pair))
        trials.append(qsabench.measure(pair.control, pair.candidate, *pair.inputs, seed=seed, **options))
        assert trials[-1].verdict, trials[-1].error
    control_ms, candidate_ms, truth = map(statistics.median, zip(*loops, strict=True))
    # Where nothing is asynchronous, the wall clock is the queued one.
    speedups = [trial.queued_speedup or trial.wall_speedup for trial in trials]
    sign = "faster" if truth > 1 else "slower"
    allowed = [sign] if abs(truth - 1) > NO_CHANGE else [sign, "same", "inconclusive"]
    if pair.control.fn is pair.candidate.fn:
        allowed = ["same", "inconclusive"]
    return {
        "pair": name,
        "loop_speedup": truth,
        "queued_speedup": statistics.median(speedups),
        "device_speedup": statistics.median(trial.device_speedup or 0 for trial in trials) or None,
        "off_by_pct": 100 * (statistics.median(speedups) / truth - 1),
        "verdicts": [trial.verdict for trial in trials],
        "has_the_loops_sign": all(trial.verdict in allowed for trial in trials),
        "loop_ms": [control_ms, candidate_ms],
        "queued_ms": [
            statistics.median(
                getattr(trial.by_clock.get("queued") or trial.by_clock["wall"], side) for trial in trials
            )
            for side in ("control_ms", "candidate_ms")
        ],
        "loop_speedups": [speedup for *_, speedup in loops],
        "queued_speedups": speedups,
        "waits": [trial.waits for trial in trials],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--budget", type=float, default=Settings().budget, help="qsabench's, for each turn")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument(
        "--only", metavar="PAIR", help="measure this pair again, and keep the file's other rows"
    )
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    pairs, rows = pairs_for(active_backend()), {}
    if arguments.only:
        pairs = {arguments.only: pairs[arguments.only]}
        rows = {row["pair"]: row for row in json.loads(arguments.out.read_text())["rows"]}
    for name, make in pairs.items():
        rows[name] = row = row_of(name, make(), arguments.budget, arguments.turns)
        figures = [f"{row[key] or 0:.3f}" for key in ("loop_speedup", "queued_speedup", "device_speedup")]
        print(f"{name:<34} loop, queued, device: {' '.join(figures)}  {row['verdicts']}", flush=True)
        environment = describe_environment(None).model_dump(exclude_none=True)
        record = {"environment": environment, "budget": arguments.budget, "rows": list(rows.values())}
        arguments.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
