"""qsabench's verdicts against the truth: each pair is also timed in a plain long loop.

    python benchmarks/loop_agreement.py --out results/cpu-loop-agreement.json

The loop knows nothing of the harness. It calls one side over and over, submits each result, and waits at the
end. Where a cache is updated in place it waits after every step, as a decoding loop does for its token. The
sides take turns in stretches, so that the machine's drift cancels, and the median ratio is the truth.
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

ROUNDS, STRETCH_S = 9, 0.06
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


def row_of(name: str, pair: LoopPair, budget: float) -> dict[str, Any]:
    control_ms, candidate_ms, truth = loop_times(pair)
    options = {"state": pair.state, "steps": pair.steps, "budget": budget}
    trial = qsabench.measure(pair.control, pair.candidate, *pair.inputs, **options)
    # Where nothing is asynchronous, the wall clock is the queued one.
    queued = trial.queued_speedup or trial.wall_speedup
    sign = "faster" if truth > 1 else "slower"
    allowed = [sign] if abs(truth - 1) > NO_CHANGE else [sign, "same", "inconclusive"]
    return {
        "pair": name,
        "loop_speedup": truth,
        "queued_speedup": queued,
        "device_speedup": trial.device_speedup,
        "verdict": trial.verdict or f"{trial.status}: {trial.error}",
        "clock": trial.clock,
        "has_the_loops_sign": trial.verdict in allowed,
        "off_by_pct": queued and 100 * (queued / truth - 1),
        "loop_ms": [control_ms, candidate_ms],
        "by_clock": {clock: each.model_dump() for clock, each in trial.by_clock.items()},
        "repeats": trial.repeats,
        "waits": trial.waits,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--budget", type=float, default=3.0, help="qsabench's, for each pair")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    rows = []
    for name, make in pairs_for(active_backend()).items():
        rows.append(row := row_of(name, make(), arguments.budget))
        figures = [f"{row[key] or 0:.3f}" for key in ("loop_speedup", "queued_speedup", "device_speedup")]
        print(f"{name:<34} loop, queued, device: {' '.join(figures)}  {row['verdict']}", flush=True)
        environment = describe_environment(None).model_dump(exclude_none=True)
        record = {"environment": environment, "budget": arguments.budget, "rows": rows}
        arguments.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
