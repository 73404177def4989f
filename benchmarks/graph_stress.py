"""Whether the device clock survives MLX's CUDA graphs, which MLX uses by default.

    python benchmarks/graph_stress.py --out results/h100-graph-stress.json

It makes 20 default runs of `attention`, all at once, and meanwhile calls `qsabench.measure` 20 times in
this process. They share the GPU, so their times mean nothing and are not kept.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import qsabench
from qsabench.clocks import clock_type
from qsabench.machine.environment import describe_environment
from qsabench.result.trial import Trial
from qsabench.suites.attention import attention

COUNT = 20


def run_attention(folder: Path) -> int:
    """With a lock folder of its own, so that it does not wait for its turn on the GPU."""
    folder.mkdir()
    command = [sys.executable, "-m", "qsabench", "run", "attention", "--out", str(folder / "result.json")]
    environment = os.environ | {"QSABENCH_LOCK_FOLDER": str(folder)}
    return subprocess.run(command, env=environment, capture_output=True, check=False).returncode


def measured_here() -> list[Trial]:
    case = attention(qsabench.load_capture("sample"), "cuda")
    inputs = case.make_inputs()
    candidates = islice(cycle(case.candidates.values()), COUNT)
    return [qsabench.measure(case.control, candidate, *inputs, budget=0.5) for candidate in candidates]


def summary(trials: list[Trial]) -> dict[str, object]:
    return {
        "statuses": Counter(trial.status for trial in trials),
        "traced": sum("device" in trial.by_clock for trial in trials),
        "with_graphs_off": Counter(
            trial.variant for trial in trials for each in trial.warnings if each.code == "cuda_graphs_off"
        ),
        "errors": sorted({trial.error for trial in trials if trial.error}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    if reason := clock_type("device").unavailable():
        sys.exit(f"There is no device clock to try: {reason}.")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(COUNT) as pool:
        runs = pool.map(run_attention, [Path(scratch, str(number)) for number in range(COUNT)])
        record = {"measure": summary(measured_here())}
        print(record, flush=True)
        exit_codes = Counter(runs)
        results = map(qsabench.read_result, Path(scratch).glob("*/result.json"))
        trials = [trial for result in results for trial in result.trials]
    record["run"] = {"exit_codes": exit_codes, **summary(trials)}
    print(record)
    environment = describe_environment(None).model_dump(exclude_none=True)
    arguments.out.write_text(json.dumps({"environment": environment, **record}, indent=1) + "\n")


if __name__ == "__main__":
    main()
