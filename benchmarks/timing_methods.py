"""Ways of timing a change, on pairs whose true difference is known.

The methods take turns, and each gets the same time for its timed calls. A method reports a change when
its estimate is past 1% and its own significance test, if it has one, agrees.

    python benchmarks/timing_methods.py cpu --out results/cpu-timing-methods.json
    python benchmarks/timing_methods.py gpu --out results/h100-timing-methods.json

The CPU comparison needs pytest-benchmark and pyperf, and the GPU one torch and Triton.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from machine_load import busy_processes
from workloads import chain, chain_input, torch_matmuls, torch_softmaxes

import qsabench
from qsabench.machine.environment import describe_environment

THRESHOLD = 0.01
TRUE_CHANGE_PCT = 2
HERE = Path(__file__).parent


class Answer(NamedTuple):
    """The candidate's time over the control's, and whether the method stands behind a difference."""

    ratio: float
    significant: bool = True

    @property
    def flagged(self) -> bool:
        return self.significant and abs(math.log(self.ratio)) > math.log1p(THRESHOLD)


# A method is given the candidate's extra work in percent, the seconds for both sides, and a seed.
Method = Callable[[int, float, int], Answer]


def with_qsabench(control: Any, candidate: Any, inputs: tuple[Any, ...], seconds: float, seed: int) -> Answer:
    # Warming up can take a third as long as the budget. With a threshold of 0 it uses all of its time.
    trial = qsabench.measure(control, candidate, *inputs, budget=0.75 * seconds, threshold=0, seed=seed)
    assert trial.speedup and trial.speedup_ci, trial.error
    return Answer(1 / trial.speedup, not trial.speedup_ci[0] <= 1 <= trial.speedup_ci[1])


def cpu_qsabench(extra: int, seconds: float, seed: int) -> Answer:
    return with_qsabench(chain(0), chain(extra), (chain_input(),), seconds, seed)


def plain_loop(extra: int, seconds: float, _: int) -> Answer:
    """Warm up and take the mean of a loop, for one side and then the other."""
    x, means = chain_input(), []
    for function in (chain(0), chain(extra)):
        for _ in range(5):
            mx.eval(function(x))
        start, calls = time.perf_counter(), 0
        while time.perf_counter() - start < seconds / 2:
            mx.eval(function(x))
            calls += 1
        means.append((time.perf_counter() - start) / calls)
    return Answer(means[1] / means[0])


def pytest_benchmark(extra: int, seconds: float, _: int) -> Answer:
    """Two tests in one session, compared by their minima, which is what it sorts by."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out.json")
        command = [sys.executable, "-m", "pytest", str(HERE / "workloads.py"), "-p", "no:cacheprovider"]
        command += ["-c", os.devnull, f"--benchmark-max-time={seconds / 2}", f"--benchmark-json={out}"]
        subprocess.run(command, env=os.environ | {"EXTRA": str(extra)}, capture_output=True, check=True)
        control, candidate = (each["stats"]["min"] for each in json.loads(out.read_text())["benchmarks"])
    return Answer(candidate / control)


def with_pyperf(extra: int, seconds: float, _: int) -> Answer:
    """Three processes a side, compared by their means and by its own t test."""
    import pyperf
    from pyperf._compare import is_significant_benchs

    processes, values, x = 3, 4, chain_input()
    start = time.perf_counter()
    mx.eval([chain(0)(x) for _ in range(10)])
    loops = max(1, round(seconds / 2 / processes / (values + 1) / ((time.perf_counter() - start) / 10)))
    sides = []
    with tempfile.TemporaryDirectory() as scratch:
        for side, steps in enumerate((0, extra)):
            out = str(Path(scratch, f"{side}.json"))
            flags = [
                f"--processes={processes}",
                f"--values={values}",
                f"--loops={loops}",
                "--copy-env",
                "-o",
                out,
            ]
            command = [sys.executable, str(HERE / "workloads.py"), *flags]
            subprocess.run(command, env=os.environ | {"EXTRA": str(steps)}, capture_output=True, check=True)
            sides.append(pyperf.Benchmark.load(out))
    return Answer(sides[1].mean() / sides[0].mean(), is_significant_benchs(*sides)[0])


# Two functions, the second with so many percent more work.
Sides = Callable[[int], tuple[Callable[[], Any], Callable[[], Any]]]


def gpu_qsabench(sides: Sides, extra: int, seconds: float, seed: int) -> Answer:
    return with_qsabench(*sides(extra), (), seconds, seed)


def do_bench(sides: Sides, extra: int, seconds: float, _: int) -> Answer:
    """One side and then the other, with its default of one part warm-up to four of timing."""
    import triton.testing

    ms = 1e3 * seconds / 2
    control, candidate = (triton.testing.do_bench(side, ms / 5, ms * 4 / 5) for side in sides(extra))
    return Answer(candidate / control)


def do_bench_cudagraph(sides: Sides, extra: int, seconds: float, _: int) -> Answer:
    """One side and then the other. It replays a graph of `rep` milliseconds ten times."""
    import triton.testing

    control, candidate = (
        triton.testing.do_bench_cudagraph(side, 1e3 * seconds / 20) for side in sides(extra)
    )
    return Answer(candidate / control)


class Plan(NamedTuple):
    methods: dict[str, Method]
    seconds: float
    rounds: int
    busy_processes: tuple[int, ...]
    # Comparisons are made after an edit, so a GPU has had time to go idle.
    idle_seconds: float
    extras: tuple[int, ...] = (0, TRUE_CHANGE_PCT)


def gpu_plan(sides: Sides, extras: tuple[int, ...]) -> Plan:
    methods = {"qsabench": gpu_qsabench, "do_bench": do_bench, "do_bench_cudagraph": do_bench_cudagraph}
    return Plan(
        {name: partial(method, sides) for name, method in methods.items()}, 0.25, 12, (0,), 0.25, extras
    )


PLANS = {
    "cpu": {
        "1 ms chain": Plan(
            {
                "qsabench": cpu_qsabench,
                "plain MLX loop": plain_loop,
                "pytest-benchmark": pytest_benchmark,
                "pyperf": with_pyperf,
            },
            seconds=0.6,
            rounds=20,
            busy_processes=(0, 2),
            idle_seconds=0,
        )
    },
    "gpu": {
        "1 ms matmul": gpu_plan(torch_matmuls, (0, TRUE_CHANGE_PCT)),
        "100 us softmax": gpu_plan(lambda _: torch_softmaxes(16384), (0,)),
        "2 us softmax": gpu_plan(lambda _: torch_softmaxes(1), (0,)),
    },
}


def compare_methods(plan: Plan, rounds: int) -> list[dict[str, Any]]:
    answers: dict[tuple[str, int], list[Answer]] = {}
    elapsed = dict.fromkeys(plan.methods, 0.0)
    turns, coin = [(name, extra) for name in plan.methods for extra in plan.extras], random.Random(0)
    for seed in range(rounds):
        for name, extra in coin.sample(turns, len(turns)):
            time.sleep(plan.idle_seconds)
            start = time.monotonic()
            answers.setdefault((name, extra), []).append(plan.methods[name](extra, plan.seconds, seed))
            elapsed[name] += time.monotonic() - start
    rows = []
    for name in plan.methods:
        same, changed = answers[name, 0], answers.get((name, TRUE_CHANGE_PCT), [])
        rows.append(
            {
                "method": name,
                "pairs": rounds,
                "false_alarms": sum(answer.flagged for answer in same),
                "rms_error_pct": 100 * math.sqrt(sum(math.log(each.ratio) ** 2 for each in same) / rounds),
                "found": sum(answer.flagged and answer.ratio > 1 for answer in changed) if changed else None,
                "seconds_with_overheads": elapsed[name] / (len(plan.extras) * rounds),
                "identical_ratios": [answer.ratio for answer in same],
                "changed_ratios": [answer.ratio for answer in changed],
            }
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", choices=PLANS)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    rows = []
    for work, plan in PLANS[arguments.device].items():
        for method in plan.methods.values():
            method(0, plan.seconds, 0)
        for busy in plan.busy_processes:
            with busy_processes(busy):
                for row in compare_methods(plan, arguments.rounds or plan.rounds):
                    rows.append({"work": work, "busy_processes": busy, **row})
                    print({key: value for key, value in rows[-1].items() if "ratios" not in key}, flush=True)
    record = {"seconds_a_comparison": plan.seconds, "true_change_pct": TRUE_CHANGE_PCT, "rows": rows}
    environment = describe_environment(None).model_dump(exclude_none=True)
    arguments.out.write_text(json.dumps({"environment": environment, **record}, indent=1) + "\n")


if __name__ == "__main__":
    main()
