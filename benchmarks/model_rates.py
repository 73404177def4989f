"""How often `qsabench model` fails a planted fault, and accuses an honest patch, over mlx-lm's architectures.

    python benchmarks/model_rates.py --out results/cpu-model-rates.json

Each patch gets the checks of a decode trial of two steps, and no timing. A fault counts if it moves the
logits by more than float32's rounding, when both models are widened to that. It takes about ten minutes.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from functools import partial
from importlib import metadata
from pathlib import Path

import mlx.core as mx
from _model_patches import FAULTS, HONEST
from _tiny_models import ARCHITECTURES, has_experts, write_model

from qsabench.case.case import Skip, resolve
from qsabench.checks.failure import Failed
from qsabench.checks.numerics import compare
from qsabench.models.load import load
from qsabench.models.phases import Decode
from qsabench.models.request import ModelRequest
from qsabench.models.study import Study
from qsabench.models.variant import patched, stock

PROMPT, STEPS = 16, 2
# In float32, rounding moves the logits by less than this share. A bias that softmax cancels does no more.
NO_CHANGE = 1e-5


def changes_the_model(folder: Path, patch) -> bool:
    loaded = load(str(folder))
    loaded.model.set_dtype(mx.float32)
    phase = Decode(loaded, PROMPT, STEPS)
    sides = (phase.outputs(side) for side in (stock(loaded), patched(loaded, patch)))
    ours, theirs = (mx.concatenate(list(side.values())) for side in sides)
    return float(mx.linalg.norm(theirs - ours) / mx.linalg.norm(ours)) > NO_CHANGE


def outcomes(folder: Path, seed: str) -> dict[str, tuple[str, str]]:
    """Each patch's outcome and message."""

    def seeded(patch, model):
        return patch(model, random.Random(seed + patch.__name__))

    patches = {patch.__name__: partial(seeded, patch) for patch in (*FAULTS, *HONEST)}
    loaded, found = load(str(folder)), {}
    phase = Decode(loaded, PROMPT, STEPS)
    case = Study(ModelRequest(loaded, patches, {}), phase).case()
    expected = phase.outputs(stock(loaded))
    for name, entry in case.entries():
        try:
            if name in (each.__name__ for each in FAULTS) and not changes_the_model(folder, patches[name]):
                continue
            candidate = resolve(entry, case.inputs)
        except Skip:
            continue
        except Failed as failed:
            if failed.failure.status != "skipped":
                found[name] = failed.failure.status, str(failed)
            continue
        state = candidate.state()
        outputs = {path: case.view(candidate.fn(*case.inputs, state)) for path in expected}
        if problem := compare(expected, outputs, candidate.tolerance).problem:
            found[name] = "mismatch", problem
        elif not candidate.same_as_control:
            found[name] = ("warned", candidate.warning) if candidate.warning else ("ok", "")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES), help="architectures [default: all]")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    # Compiling for each architecture would take most of the time, and changes only rounding.
    mx.disable_compile()
    counts, surprises = {patch.__name__: Counter() for patch in (*FAULTS, *HONEST)}, []
    for name in options.names:
        # On a CPU, MLX multiplies by 16-bit experts only when they are quantised.
        for precision in ("4-bit",) if has_experts(name) else ("bfloat16", "float16", "4-bit"):
            with tempfile.TemporaryDirectory() as scratch:
                write_model(folder := Path(scratch, name), name, precision, options.seed)
                found = outcomes(folder, f"{name} {precision} {options.seed}")
            for patch, (outcome, message) in found.items():
                counts[patch][outcome] += 1
                if outcome != ("ok" if patch in (each.__name__ for each in HONEST) else "mismatch"):
                    surprises.append({"model": f"{name}, {precision}", "patch": patch, "outcome": outcome})
                    print(f"{name}, {precision}, {patch}: {outcome}. {message}", flush=True)
    for patch, count in counts.items():
        print(f"{patch:16} of {count.total():3}: {dict(count)}")
    if options.out:
        record = {
            "versions": {name: metadata.version(name) for name in ("mlx", "mlx-lm")},
            "seed": options.seed,
            "architectures": options.names,
            "outcomes": counts,
            "surprises": surprises,
        }
        options.out.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
