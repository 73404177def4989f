"""How many planted faults `check` and `run` find, and how many honest rewrites they accuse.

    python benchmarks/fault_rates.py --out results/cpu-fault-rates.json

The corpus is in fault_corpus/, as ordinary benchmark files. Every fault passes on its given input. This
takes half an hour, and needs torch. `check` has its defaults. `run` has its default checks, but takes
few samples.
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import qsabench
from qsabench import arrays
from qsabench.arrays.walk import output_leaves
from qsabench.case.benchmark import Benchmark
from qsabench.case.case import Case, Entry, resolve
from qsabench.result.ids import matches
from qsabench.result.trial import Trial

CORPUS = Path(__file__).with_name("fault_corpus")
FEW_SAMPLES = ("--blocks", "2", "--warmup", "0", "--repeats", "1")
# KernelBench's limits, which it uses as both `atol` and `rtol`.
ALLCLOSE = {"float16": 1e-2, "bfloat16": 1e-2}
ALLCLOSE_OTHERWISE = 1e-4


@dataclass(frozen=True)
class Outcome:
    """What each judge has against one candidate. None means that it passed."""

    id: str
    label: str
    allclose: str | None
    run: str | None
    check: str | None


def outputs_of(case: Case, entry: Any) -> dict[str, Any]:
    inputs = case.make_inputs()
    function, state = resolve(entry, inputs).fn, [case.state()] if case.state else []
    found = output_leaves(function(*inputs, *state))
    return {path: arrays.snapshot(leaf) for path, leaf in found.items()}


def is_allclose(case: Case, entry: Entry) -> bool:
    """One call on the given input. A lossy case has its own limit, as a share of the largest value."""
    expected, found = outputs_of(case, case.control), outputs_of(case, entry)
    for path, leaf in expected.items():
        ours, theirs = arrays.to_numpy(leaf), arrays.to_numpy(found[path])
        atol = rtol = ALLCLOSE.get(arrays.dtype_name(leaf), ALLCLOSE_OTHERWISE)
        if case.tolerance and case.tolerance.relative_rmse:
            atol = case.tolerance.relative_rmse * np.abs(ours).max()
        if ours.shape != theirs.shape or not np.allclose(theirs, ours, rtol, atol):
            return False
    return True


def by_allclose(file: Path, pattern: str = "*") -> dict[str, bool]:
    """Whether each of the file's trials passes, on the inputs that a worker builds."""
    sys.path.insert(0, str(CORPUS))
    passes = {}
    for benchmark in vars(importlib.import_module(file.stem)).values():
        if isinstance(benchmark, Benchmark):
            arrays.seed_generators(0)
            case = benchmark()
            for variant, entry in case.entries():
                if matches(pattern, identifier := f"{benchmark.name}/{variant}"):
                    passes[identifier] = is_allclose(case, entry)
    return passes


def trials_of(command: str, file: Path, *flags: str) -> dict[str, Trial]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "result.json")
        words = [sys.executable, "-m", "qsabench", command, str(file), "--out", str(out), *flags]
        print(f"qsabench {command} {file.name}", file=sys.stderr)
        ended = subprocess.run(words, capture_output=True, text=True, check=False)
        if ended.returncode not in (0, 1) or not out.exists():
            sys.exit(ended.stderr)
        return {trial.id: trial for trial in qsabench.read_result(out).trials}


def objection(trial: Trial) -> str | None:
    if trial.failed:
        return f"{trial.status}: {trial.error}"
    return next((f"narrow: {each.message}" for each in trial.warnings if each.code == "narrow"), None)


def outcomes_of(file: Path, pattern: str) -> list[Outcome]:
    if not (passes := by_allclose(file, pattern)):
        return []
    ran = trials_of("run", file, "--filter", pattern, *FEW_SAMPLES)
    checked = trials_of("check", file, "--filter", pattern)
    outcomes = []
    for identifier, is_close in passes.items():
        label, example = ran[identifier].variant.partition(".")[0], ran[identifier].counterexample
        shows_at_once = not is_close or (example and example.input == "the given inputs")
        assert label == "honest" or not shows_at_once, f"{identifier} is wrong on its given input."
        verdicts = objection(ran[identifier]), objection(checked[identifier])
        outcomes.append(Outcome(identifier, label, None if is_close else "not close", *verdicts))
    return outcomes


def rates(outcomes: list[Outcome]) -> dict[str, dict[str, int]]:
    """For each kind of candidate, how many there are and how many each judge objects to."""
    kinds = {
        "faults": ("fault", "size_fault"),
        "faults that need no other size": ("fault",),
        "honest rewrites": ("honest",),
    }
    table = {}
    for kind, labels in kinds.items():
        chosen = [each for each in outcomes if each.label in labels]
        table[kind] = {"count": len(chosen)}
        for judge in ("allclose", "run", "check"):
            table[kind][judge] = sum(getattr(each, judge) is not None for each in chosen)
        table[kind]["either"] = sum(bool(each.run or each.check) for each in chosen)
    return table


def errors(outcomes: list[Outcome]) -> list[str]:
    """Each miss and each false accusation."""
    lines = []
    for each in outcomes:
        for judge, said in (("run", each.run), ("check", each.check)):
            if each.label == "honest" and said:
                lines.append(f"{judge} accuses {each.id}: {said}")
            elif each.label != "honest" and not said and (judge, each.label) != ("run", "size_fault"):
                lines.append(f"{judge} misses {each.id}")
    return sorted(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="Ids, such as 'softmax/*'.")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    files = sorted(CORPUS.glob("in_*.py"))
    outcomes = [each for file in files for each in outcomes_of(file, options.only)]
    if not outcomes:
        parser.error(f"--only {options.only!r} matches no id. Try '*{options.only}*'.")
    table, lines = rates(outcomes), errors(outcomes)
    operators = len({each.id.partition("/")[0] for each in outcomes if each.label != "honest"})
    print(*lines, f"\nObjections, with faults in {operators} operators:", sep="\n")
    for kind, counts in table.items():
        total = counts["count"]
        shares = (f"{judge} {n} ({n / max(total, 1):.1%})" for judge, n in counts.items() if judge != "count")
        print(f"{total} {kind}: {', '.join(shares)}")
    if options.out:
        saved = {"operators": operators, "objections": table, "errors": lines}
        options.out.write_text(json.dumps(saved, indent=1) + "\n")


if __name__ == "__main__":
    main()
