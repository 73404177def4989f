"""How the time and memory of `qsabench compare` grow with the number of trials, where MLX cannot be imported.

The results are made up, but as large as a GPU's: two clocks, and the block counts at which sampling stops.

    python benchmarks/compare_scale.py --out results/cpu-compare-scale.json
"""

import argparse
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

SIZES = (500, 5_000)
BLOCKS = (32, 48, 72, 108, 162, 243, 365)
REPEATS = 3
WITHOUT_MLX = "import sys; sys.modules['mlx'] = None; from qsabench.cli import main; main()"


def write_made_up(path: Path, count: int, seed: int) -> None:
    # Imported in the child alone, for the reason that `main` gives.
    import numpy as np

    from qsabench.result.derive import with_statistics
    from qsabench.result.ids import trial_id
    from qsabench.result.schema import Result
    from qsabench.result.trial import Arm, Trial
    from qsabench.result.write import to_bytes

    generator = np.random.default_rng(seed)

    def arm(ms: float, blocks: int) -> Arm:
        times = ms * generator.lognormal(0, 0.01, 2 * blocks)
        return Arm(samples_ms=times.round(6).tolist(), wall_samples_ms=(times + 0.02).round(6).tolist())

    def trial(number: int) -> Trial:
        blocks, params = (
            BLOCKS[number % len(BLOCKS)],
            {"rows": 1 + number // 20, "tile": 8 * (1 + number % 20)},
        )
        measured = Trial(
            id=trial_id("matmul", "tiled", params),
            group="matmul",
            variant="tiled",
            params=params,
            candidate_params=["tile"],
            status="ok",
            clock="device",
            relative_rmse=1e-7,
            equal_fraction=0.9,
            order=["control", "candidate", "candidate", "control"] * blocks,
            control=arm(2.0, blocks),
            candidate=arm(1.0 + number % 20 / 10, blocks),
        )
        return with_statistics(measured, 1.0)

    path.write_bytes(to_bytes(Result(trials=[trial(number) for number in range(count)])))


def measure(files: list[Path]) -> dict[str, float]:
    command = [sys.executable, "-c", WITHOUT_MLX, "compare", *map(str, files), "--gate"]
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"compare exited with {process.returncode}")
    return {
        "seconds": round(time.monotonic() - start, 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "peak_memory_mb": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "python": platform.python_version()}
    record: dict[str, Any] = {"environment": machine, "median_of": REPEATS, "sizes": []}
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, name) for name in ("base.json", "head.json")]
        for count in SIZES:
            # A child's peak memory counts its parent's, so this process must stay small.
            with multiprocessing.Pool(1) as pool:
                pool.starmap(write_made_up, [(path, count, seed) for seed, path in enumerate(files)])
            runs = sorted((measure(files) for _ in range(REPEATS)), key=lambda run: run["seconds"])
            summary = {
                "trials": count,
                "file_mb": round(files[0].stat().st_size / 1e6, 1),
                **runs[REPEATS // 2],
            }
            print(summary, flush=True)
            record["sizes"].append(summary)
    arguments.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
