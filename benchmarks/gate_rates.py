"""How often `qsabench gate` passes unchanged code, and how often it catches a small slowdown.

It builds a small git repository with a package under src/, and gates edits of it against HEAD.
With --editable, pip first installs that package into a scratch environment, so that a plain import
would give both sides the checkout's code.

    python benchmarks/gate_rates.py cpu --editable --out results/cpu-gate.json
    python benchmarks/gate_rates.py gpu --out results/h100-gate.json
"""

import argparse
import json
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path
from typing import Any, NamedTuple

from machine_load import busy_processes

# A chain of equal steps, about 2 ms long, whose output does not depend on its length.
CPU_KERNEL = """\
import mlx.core as mx

def inputs():
    return (mx.random.normal((384, 512)),)

def run(x):
    for _ in range(100 + {extra}):
        x = mx.abs(x)
    return x
"""
# A matmul of about 1 ms. Padding its operands with zeros adds work and changes nothing. Both depths are
# whole tiles, so that cuBLAS runs the same kernel.
GPU_KERNEL = """\
import mlx.core as mx

DEPTH = 16000

def inputs():
    operands = [mx.random.normal((rows, DEPTH)).astype(mx.bfloat16) for rows in (4181, 5376)]
    padded = [[mx.pad(x, [(0, 0), (0, DEPTH * pct // 100)]) for x in operands] for pct in (0, 2)]
    return (dict(zip((0, 2), padded)),)

def run(by_extra_pct):
    x, w = by_extra_pct[{extra}]
    return x @ w.T
"""
BENCHMARK = """\
import qsabench
from project import kernel

@qsabench.benchmark()
def work():
    return qsabench.Case(inputs=kernel.inputs, control=kernel.run)
"""
PYPROJECT = """\
[project]
name = "project"
version = "1"
"""


class Condition(NamedTuple):
    extra_work_pct: int
    busy_processes: int
    gates: int


PLANS = {
    "cpu": (CPU_KERNEL, 3, [Condition(0, 0, 20), Condition(0, 2, 20), Condition(8, 0, 10)]),
    "gpu": (GPU_KERNEL, 1, [Condition(0, 0, 1), Condition(2, 0, 1)]),
}


def make_repository(folder: Path, kernel: str) -> Path:
    """Returns the file that the head edits."""
    package = folder / "src" / "project"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "kernel.py").write_text(kernel.format(extra=0))
    (folder / "bench.py").write_text(BENCHMARK)
    (folder / "pyproject.toml").write_text(PYPROJECT)
    identity = ["-c", "user.name=qsabench", "-c", "user.email=qsabench@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Add the kernel"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return package / "kernel.py"


def install_editable(repository: Path, environment: Path) -> str:
    """Returns a Python that has the repository in editable mode, and this Python's packages."""
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": str(environment)}))
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
    python = str(environment / "bin" / "python")
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--editable", repository], check=True)
    subprocess.run([python, "-c", "import project"], cwd=environment, check=True)
    return python


def gate(python: str, folder: Path, threshold: float, seed: int) -> tuple[dict[str, Any], float]:
    flags = ["--base", "HEAD", "--threshold", str(threshold), "--seed", str(seed), "--format", "json"]
    command = [python, "-m", "qsabench", "gate", str(folder / "bench.py"), *flags]
    start = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if done.returncode not in (0, 1):
        sys.exit(done.returncode)
    return json.loads(done.stdout), time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("device", choices=PLANS)
    parser.add_argument("--editable", action="store_true")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    kernel, threshold, conditions = PLANS[arguments.device]

    record: dict[str, Any] = {"threshold": threshold, "editable": arguments.editable, "conditions": []}
    with tempfile.TemporaryDirectory() as scratch:
        repository, python = Path(scratch, "repository"), sys.executable
        edited = make_repository(repository, kernel)
        if arguments.editable:
            python = install_editable(repository, Path(scratch, "environment"))
        for condition in conditions:
            edited.write_text(kernel.format(extra=condition.extra_work_pct))
            with busy_processes(condition.busy_processes):
                gates = [gate(python, repository, threshold, seed) for seed in range(condition.gates)]
            record["environment"] = gates[0][0]["environment"] | {"git": None}
            summary = condition._asdict() | {
                "passed": sum(found["passed"] for found, _ in gates),
                "longest_seconds": round(max(seconds for _, seconds in gates), 1),
            }
            print(summary, flush=True)
            record["conditions"].append(summary | {"rows": [found["rows"][0] for found, _ in gates]})
            arguments.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
