"""How long every command and public call takes, on a small and a large input.

    python benchmarks/answer_times.py --out results/cpu-answer-times.json

A command's time includes the start of Python and of its worker. A call is timed in this process, after its
imports. CPU seconds count child processes too, and change less than wall time on a busy machine.
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import typer

import qsabench
from qsabench import cli, kernels
from qsabench.machine.environment import describe_environment

BENCH = """
import numpy as np, qsabench

@qsabench.benchmark(rows=range(1, {count} + 1))
def root(rows):
    x = np.random.default_rng(0).random((rows, 777))
    return qsabench.Case(inputs=(x,), control=lambda x: x**0.5, candidates={{"sqrt": np.sqrt}})
"""
TUNED = """
import numpy as np, qsabench

@qsabench.benchmark(rows=[3])
def root(rows):
    space = qsabench.Space(lambda config: lambda x: np.sqrt(x), tile=list(range({count} + 1)))
    return qsabench.Case(inputs=(np.ones((rows, 777)),), control=np.sqrt, space=space)
"""
NET = """
import mlx.core as mx, mlx.nn as nn

def build():
    return nn.Sequential(*(nn.Linear(48, 48) for _ in range({count}))), (mx.random.normal((5, 48)),)
"""
# For each size: trials, configs or layers to measure, and trials and commits to read.
SIZES = {"small": (1, 3, 3), "large": (12, 200, 60)}
# These take a model or the machine as it is, so they have one size.
WHOLE = ["--help", "doctor", "calibrate --out calibration.json"]
COMMANDS = [
    "list bench.py",
    "run bench.py --out run.json",
    "check bench.py --budget 1 --out check.json",
    "gate bench.py --base HEAD",
    "tune tuned.py --table table.json",
    "golden record bench.py --out golden.jsonl",
    "golden check golden.jsonl",
    "model net.py:build --patch accelerate --out model.json",
    "profile net.py:build",
    "report stored.json",
    "report stored.json --format html",
    "report history",
    "report history --format html",
    "compare history/0.json history/1.json",
    "merge run.json --out merged.json",
]

Work = tuple[str, Callable[[], object]]


def command(words: str) -> Work:
    def run() -> None:
        done = subprocess.run(
            [sys.executable, "-m", "qsabench", *words.split()], capture_output=True, text=True
        )
        if done.returncode > 1:
            raise SystemExit(f"qsabench {words}: {done.stderr}")

    return f"qsabench {words}", run


def stored_result(trials: int, commit: int) -> str:
    dice = random.Random(commit)

    def trial(number: int) -> dict[str, Any]:
        arms = {
            side: {"samples_ms": [ms * dice.lognormvariate(0, 0.01) for _ in range(96)]}
            for side, ms in (("control", 2.0), ("candidate", 1.0))
        }
        group, rows = f"op{number // 10}", 2 ** (number % 10)
        names = {"id": f"{group}/fused[rows={rows}]", "group": group, "variant": "fused"}
        figures = {"verdict": "faster", "speedup": 2.0, "speedup_ci": [1.98, 2.02], "bytes": 1e6 * rows}
        return {**names, **figures, **arms, "params": {"rows": rows}, "status": "ok"}

    git = {"commit": f"{commit:040x}", "committed": "2026-01-01T00:00:00Z", "ancestors": commit}
    listed = list(map(trial, range(trials)))
    return json.dumps({"format": "qsabench/1", "environment": {"git": git}, "trials": listed})


def make_project(count: int, trials: int, commits: int) -> None:
    for name, text in {"bench.py": BENCH, "tuned.py": TUNED, "net.py": NET}.items():
        Path(name).write_text(text.format(count=count))
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@example.com commit -qm base"):
        subprocess.run(["git", *words.split()], check=True)
    Path("stored.json").write_text(stored_result(trials, 0))
    Path("history").mkdir()
    for commit in range(commits):
        Path(f"history/{commit}.json").write_text(stored_result(trials, commit))


def taking(ms: float, x: Any) -> Any:
    end, y = time.perf_counter() + ms / 1e3, 2 * x
    while time.perf_counter() < end:
        pass
    return y


def calls(is_large: bool, count: int) -> Iterator[Work]:
    ms, side = (100, 1500) if is_large else (1, 8)
    for name, library in (("NumPy", np), ("MLX", mx)):
        x = library.array(np.random.default_rng(0).random((31, 33), dtype=np.float32))
        win = partial(qsabench.measure, partial(taking, ms), partial(taking, ms / 10), x)
        yield f"measure, a 10x win over {ms} ms, {name}", win
        x = library.array(np.random.default_rng(0).random((side, side), dtype=np.float32))
        yield f"measure, a square, {name}", partial(qsabench.measure, lambda x: x * x, library.square, x)
    yield "timeit", partial(qsabench.timeit, mx.square, x)
    yield "read_result", partial(qsabench.read_result, "stored.json")
    yield "a result in a notebook", qsabench.read_result("stored.json")._repr_html_

    table = {f"rows_{n}": {"tile": n} for n in range(1, 200 * count)}
    Path("given.json").write_text(json.dumps({"cpu": table}))
    yield "read_table", partial(qsabench.read_table, "given.json")

    model = nn.Sequential(*(nn.Linear(48, 48) for _ in range(20 * count)))
    yield "kernels.accelerate", partial(kernels.accelerate, model)


def cpu_seconds() -> float:
    used = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(each.ru_utime + each.ru_stime for each in used)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    start, used = time.monotonic(), cpu_seconds()
    work()
    return time.monotonic() - start, cpu_seconds() - used


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", default="", help="only those whose name has this text")
    parser.add_argument("--size", choices=SIZES)
    parser.add_argument("--model", help="a language model, without which `capture` is left out")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()

    whole = [*WHOLE, *([f"capture {arguments.model} --out capture.safetensors"] if arguments.model else [])]
    group: Any = typer.main.get_command(cli.app)
    if missing := group.commands.keys() - {words.split()[0] for words in whole + COMMANDS}:
        print(f"Not timed: {', '.join(missing)}")
    qsabench.measure(mx.abs, mx.negative, mx.ones(1))
    qsabench.timeit(mx.abs, mx.ones(1), blocks=2)
    rows = []
    for size in [arguments.size] if arguments.size else SIZES:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            # `calibrate` would replace the peaks that the user has measured.
            os.environ["XDG_CACHE_HOME"] = str(Path(scratch, ".cache"))
            make_project(*SIZES[size])
            words = COMMANDS + whole if size == "small" else COMMANDS
            for name, work in [*map(command, words), *calls(size == "large", SIZES[size][0])]:
                if arguments.only in name:
                    # How long a trial samples depends on luck, so it gets the median of three.
                    runs = sorted(timed(work) for _ in range(3 if name.startswith("measure") else 1))
                    seconds, cpu = runs[len(runs) // 2]
                    rows.append({"what": name, "size": size, "seconds": seconds, "cpu_seconds": cpu})
                    print(f"{seconds:7.2f} s {cpu:7.2f} s of CPU  {size}  {name}", flush=True)
    if arguments.out:
        environment = describe_environment(None).model_dump(exclude_none=True)
        arguments.out.write_text(json.dumps({"environment": environment, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    main()
