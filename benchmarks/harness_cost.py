"""What the harness itself costs: in a sample, in a long run's time, and in its worker's memory.

python benchmarks/harness_cost.py --out results/cpu-harness-cost.json
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

import qsabench
from qsabench.machine.environment import describe_environment

BLOCKS_A_ROUND = 250
# Each trial notes the worker's peak memory so far, outside the clock.
MANY_TRIALS = """
import os, resource
import mlx.core as mx, qsabench

@qsabench.benchmark(number=range(int(os.environ["TRIALS"])))
def tiny(number):
    def inputs():
        with open("memory.log", "a") as log:
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, file=log)
        return [mx.random.normal((256, 256))]

    return qsabench.Case(inputs=inputs, control=mx.abs)
"""
# It prints the seconds of one trial with state, and the process's peak memory.
WITH_STATE = """
import resource, sys, time
import mlx.core as mx, qsabench

def write(add):
    def step(x, state):
        state["cache"][:1] = add(state["cache"][:1], x)
        return state["cache"][:256] * 1
    return step

rows, steps = map(int, sys.argv[1:])
state = lambda: {"cache": mx.contiguous(mx.full((rows, 1024), 0.5))}
sides = write(mx.add), write(lambda a, b: mx.add(b, a))
start = time.monotonic()
trial = qsabench.measure(*sides, mx.random.normal((1024,)), state=state, steps=steps, blocks=1, warmup=0)
assert trial.status == "ok", trial.error
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
MIB = 2**20 if sys.platform == "darwin" else 2**10


def bare_numpy(x: Any, samples: int) -> list[int]:
    times, now = [], time.perf_counter_ns
    for _ in range(samples):
        start = now()
        np.abs(x)
        times.append(now() - start)
    return times


def bare_eval(x: Any, samples: int) -> list[int]:
    times, now = [], time.perf_counter_ns
    for _ in range(samples):
        start = now()
        mx.eval(mx.abs(x))
        times.append(now() - start)
    return times


def bare_synchronize(x: Any, samples: int) -> list[int]:
    times, now = [], time.perf_counter_ns
    for _ in range(samples):
        start = now()
        mx.async_eval(mx.abs(x))
        mx.synchronize()
        times.append(now() - start)
    return times


def sample_cost(
    function: Callable[[Any], Any], x: Any, bare: Callable[[Any, int], list[int]], rounds: int
) -> dict[str, float]:
    """The median time of one small call by the harness and by a bare loop, which take turns."""
    pairs = []
    for _ in range(rounds):
        trial = qsabench.measure(function, function, x, blocks=BLOCKS_A_ROUND, repeats=1, clock="wall")
        assert trial.control and trial.control.median_ms, trial.error
        pairs.append((1e3 * trial.control.median_ms, statistics.median(bare(x, 2 * BLOCKS_A_ROUND)) / 1e3))
    return {
        "harness_us": statistics.median(harness for harness, _ in pairs),
        "bare_us": statistics.median(loop for _, loop in pairs),
        "added_us": statistics.median(harness - loop for harness, loop in pairs),
    }


def run_cost(trials: int) -> dict[str, float]:
    """A whole command, from its start to its exit. Its early memory is that after a tenth of the trials."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "many.py").write_text(MANY_TRIALS)
        command = [sys.executable, "-m", "qsabench", "run", "many.py", "--blocks", "8", "--warmup", "1"]
        environment = os.environ | {"TRIALS": str(trials)}
        start = time.monotonic()
        subprocess.run(command, cwd=scratch, env=environment, capture_output=True, check=True)
        seconds = time.monotonic() - start
        peaks = [int(line) / MIB for line in Path(scratch, "memory.log").read_text().split()]
    assert len(peaks) == trials
    return {
        "trials": trials,
        "seconds": seconds,
        "early_memory_mib": peaks[trials // 10],
        "late_memory_mib": peaks[-1],
    }


def state_cost(state_mib: int, steps: int) -> dict[str, float]:
    """The median of three trials of one block, each in a new process. Each step returns 1 MiB."""
    command = [sys.executable, "-c", WITH_STATE, str(256 * state_mib), str(steps)]
    runs = [map(float, subprocess.check_output(command).split()) for _ in range(3)]
    seconds, peak = map(statistics.median, zip(*runs, strict=True))
    return {"state_mib": state_mib, "steps": steps, "seconds": seconds, "memory_mib": peak / MIB}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=40, help="turns of the harness and the bare loop")
    parser.add_argument("--trials", type=int, default=100, help="in the short run; the long one has 10 times")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    # First, since Linux starts a child's peak memory at its parent's.
    runs = [run_cost(trials) for trials in (arguments.trials, 10 * arguments.trials)]
    states = [state_cost(*each) for each in ((256, 1), (1, 40), (1, 640))]
    x = mx.ones(16)
    mx.eval(x)
    loops = {
        "NumPy": (np.abs, np.ones(16), bare_numpy),
        "MLX, mx.eval": (mx.abs, x, bare_eval),
        "MLX, mx.async_eval and mx.synchronize": (mx.abs, x, bare_synchronize),
    }
    samples = [{"bare_loop": name, **sample_cost(*loop, arguments.rounds)} for name, loop in loops.items()]
    record = {"samples": samples, "runs": runs, "time_ratio": runs[1]["seconds"] / runs[0]["seconds"]}
    record["states"] = states
    print(json.dumps(record, indent=1))
    environment = describe_environment(None).model_dump(exclude_none=True)
    arguments.out.write_text(json.dumps({"environment": environment, **record}, indent=1) + "\n")


if __name__ == "__main__":
    main()
