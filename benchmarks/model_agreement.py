"""`qsabench model` against `mlx_lm.benchmark`: their tokens a second, and their error on an unchanged model.

    python benchmarks/random_model.py /tmp/random-1b 1b
    python benchmarks/model_agreement.py /tmp/random-1b --out results/h100-model.json

The two take turns, each in new processes. An error is the rms of the log ratios that should be 0: between
every two runs of `mlx_lm.benchmark`, and between the sides of each qsabench run. Choose --trials and --budget
so that a qsabench run takes as long as two of `mlx_lm.benchmark`. The record has each run's whole time, with
its loading and checks.
"""

import argparse
import itertools
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PHASES = {"prefill": "prompt_tps", "decode": "generation_tps"}


def timed(*arguments: object) -> tuple[str, float]:
    start, command = time.monotonic(), [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout, time.monotonic() - start


def mlx_lm_run(options: argparse.Namespace) -> dict[str, Any]:
    sizes = ["-p", options.prefill, "-g", options.decode, "-n", options.trials]
    text, seconds = timed("mlx_lm", "benchmark", "--model", options.model, *sizes)
    means = {key: float(value) for key, value in re.findall(r"(\w+)=([\d.]+)", text.splitlines()[-1])}
    rates = {phase: means[key] for phase, key in PHASES.items()}
    return {"seconds": seconds, "peak_gb": means["peak_memory"], "tokens_per_s": rates}


def qsabench_run(options: argparse.Namespace, seed: int) -> dict[str, Any]:
    sizes = ["--prefill", options.prefill, "--decode", options.decode, "--seed", seed]
    with tempfile.TemporaryDirectory() as scratch:
        output = ["--format", "json", "--out", Path(scratch, "result.json")]
        text, seconds = timed("qsabench", "model", options.model, *sizes, "--budget", options.budget, *output)
    result = json.loads(text)
    trials = {trial["group"]: trial for trial in result["trials"]}
    return {
        "seconds": seconds,
        "peak_gb": max(trial["candidate"]["peak_memory_bytes"] for trial in trials.values()) / 1e9,
        "tokens_per_s": {phase: trial["control"]["items_per_s"] for phase, trial in trials.items()},
        "speedups": {phase: trial["speedup"] for phase, trial in trials.items()},
        "intervals": {phase: trial["speedup_ci"] for phase, trial in trials.items()},
        "waits": [trial["waits"] for trial in trials.values()],
        "sampling_seconds": sum(trial["sampling_seconds"] for trial in trials.values()),
        "environment": result["environment"],
    }


def summary(phase: str, theirs: list[dict[str, Any]], ours: list[dict[str, Any]]) -> dict[str, float]:
    their_rates, our_rates = ([run["tokens_per_s"][phase] for run in runs] for runs in (theirs, ours))
    return {
        "mlx_lm_tokens_per_s": statistics.median(their_rates),
        "qsabench_tokens_per_s": statistics.median(our_rates),
        "off_by_pct": 100 * (statistics.median(our_rates) / statistics.median(their_rates) - 1),
        "mlx_lm_error_pct": rms_pct([a / b for a, b in itertools.combinations(their_rates, 2)]),
        "qsabench_error_pct": rms_pct([run["speedups"][phase] for run in ours]),
    }


def rms_pct(ratios: list[float]) -> float:
    return 100 * math.sqrt(statistics.fmean(math.log(ratio) ** 2 for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--prefill", type=int, default=2048)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--trials", type=int, default=75, help="for each run of mlx_lm.benchmark")
    parser.add_argument("--budget", type=float, default=20, help="qsabench's, for each phase")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()

    theirs, ours = [mlx_lm_run(options)], []
    for seed in range(options.rounds):
        ours.append(qsabench_run(options, seed))
        environment = ours[-1].pop("environment")
        theirs.append(mlx_lm_run(options))
        phases = {phase: summary(phase, theirs, ours) for phase in PHASES}
        print(json.dumps(phases), flush=True)
        sizes = {key: getattr(options, key) for key in ("prefill", "decode", "trials", "budget")}
        record = {"model": Path(options.model).name, **sizes, "phases": phases}
        record |= {"mlx_lm_runs": theirs, "qsabench_runs": ours, "environment": environment}
        options.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
