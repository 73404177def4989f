"""How often the default tolerance finds a planted error, and how often it passes an honest reordering.

    python benchmarks/tolerance_rates.py --out results/cpu-tolerance-rates.json

It takes about a minute, and needs torch, which has every float dtype. The tests run its first seeds.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qsabench import Candidate, Case
from qsabench.checks.inputs import GuardedInputs
from qsabench.result.settings import Settings
from qsabench.trial.setup import Setup

DTYPES = ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn")
PLANTS = ("element", "row", "tile")
TILE = 8


def passes(control: Callable[..., Any], candidate: Callable[..., Any], *inputs: Any) -> bool:
    setup = Setup(Case(control=control), GuardedInputs(inputs), Settings())
    judge = setup.judge(Candidate(control))
    return judge.compare(judge.given, setup.bind("candidate", Candidate(candidate)).first).problem is None


def activations(rng: np.random.Generator, rows: int, columns: int, dtype: str, outlier: float) -> Any:
    """Normal values with a large row, a large channel and a single outlier. 8-bit kernels take bfloat16."""
    values = rng.normal(size=(rows, columns))
    values[rng.integers(rows)] *= outlier
    values[:, rng.integers(columns)] *= math.sqrt(outlier)
    values[rng.integers(rows), rng.integers(columns)] = outlier
    return torch.tensor(values).to(getattr(torch, "bfloat16" if "8" in dtype else dtype))


def wide(x: Any) -> Any:
    """Kernels accumulate in at least float32."""
    return x if x.dtype == torch.float64 else x.float()


def stored(x: Any, dtype: str) -> Any:
    limits = torch.finfo(getattr(torch, dtype))
    return torch.where(x.isinf(), x, x.clamp(limits.min, limits.max)).to(getattr(torch, dtype))


def is_found(plant: str, dtype: str, seed: int) -> bool:
    """Scores with a mask and outliers, in which the wrong elements are off by 1 to 3 times their rms."""
    rng = np.random.default_rng([seed, DTYPES.index(dtype), PLANTS.index(plant)])
    rows, columns = rng.integers(16, 96, 2)
    outlier = 10 ** rng.uniform(1, 1.5 if "8" in dtype else 2 if dtype == "float16" else 4)
    x, w = activations(rng, rows, 32, dtype, outlier), activations(rng, columns, 32, dtype, outlier)
    i, j = np.ogrid[:rows, :columns]
    masks = [j > i, j + 0 * i > rng.integers(8, columns), rng.random((rows, columns)) < rng.uniform(0.1, 0.9)]
    mask = torch.tensor(masks[rng.integers(3)])
    fill = [-1e4, -1e9, torch.finfo(getattr(torch, dtype)).min, -math.inf][rng.integers(4)]
    is_added = rng.random() < 0.5

    def scores(x: Any, w: Any) -> Any:
        product = wide(x) @ wide(w).T / 32
        return (
            product + mask * torch.tensor(fill, dtype=product.dtype).clamp(-1e30)
            if is_added
            else product.masked_fill(mask, fill)
        )

    row, column = (~mask).nonzero()[rng.integers(int((~mask).sum()))].tolist()
    where = {
        "element": (i == row) & (j == column),
        "row": (i == row) & (j >= 0),
        "tile": (i // TILE == row // TILE) & (j // TILE == column // TILE),
    }[plant]
    rms = (wide(x).square() @ wide(w).square().T).sqrt() / 32
    error = rms * torch.tensor(rng.uniform(1, 3, rms.shape)) * (torch.tensor(where) & ~mask)

    def wrong(x: Any, w: Any) -> Any:
        # Towards zero and beyond, so that a value at the end of its dtype's range changes too.
        return stored(scores(x, w) - scores(x, w).sign() * error, dtype)

    return not passes(lambda x, w: stored(scores(x, w), dtype), wrong, x, w)


def _in_parts(function: Callable[[slice], Any], length: int) -> list[Any]:
    return [function(slice(start, start + 16)) for start in reversed(range(0, length, 16))]


def _causal(scores: Any) -> Any:
    return scores.masked_fill(torch.ones(scores.shape).triu(1) > 0, -math.inf)


def _flash(x: Any, w: Any) -> Any:
    """The probabilities are rounded to the inputs' dtype, and divided by their sum at the end."""
    logits = _causal(wide(x) @ wide(x).flip(0).T / wide(x).norm(dim=1, keepdim=True))
    weights = (logits - logits.amax(-1, True)).exp()
    parts = _in_parts(lambda k: wide(weights.to(x.dtype))[:, k] @ wide(w)[k], len(w))
    return sum(parts) / weights.sum(-1, True)


def _attention(x: Any, w: Any) -> Any:
    return _causal(wide(x) @ wide(x).flip(0).T / wide(x).norm(dim=1, keepdim=True)).softmax(-1) @ wide(w)


def _softmax(x: Any, _: Any) -> Any:
    weights = (_causal(wide(x)) - _causal(wide(x)).amax(-1, True)).exp()
    return weights * (1 / sum(_in_parts(lambda k: weights[:, k].sum(-1, True), x.shape[1])))


def _layer_norm(x: Any, _: Any) -> Any:
    mean = sum(_in_parts(lambda k: wide(x)[:, k].sum(-1, True), x.shape[1])) / x.shape[1]
    return (wide(x) - mean) * (wide(x).square().mean(-1, True) - mean**2 + 1e-5).rsqrt()


def _rope(x: Any, tables: Any) -> Any:
    angles = torch.arange(len(x))[:, None] * 0.75 ** torch.arange(x.shape[1] // 2, dtype=torch.float64)
    (a, b), cos, sin = x.to(tables).chunk(2, -1), angles.cos().to(tables), angles.sin().to(tables)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _scan(x: Any, _: Any) -> Any:
    sums, distance = wide(x), 1
    while distance < x.shape[1]:
        sums, distance = sums + torch.nn.functional.pad(sums[:, :-distance], (distance, 0)), 2 * distance
    return sums


REORDERINGS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sum": (lambda x, _: wide(x).sum(-1), lambda x, _: sum(wide(x).unbind(-1))),
    "matmul": (
        lambda x, w: wide(x) @ wide(w).T / 32,
        lambda x, w: sum(_in_parts(lambda k: wide(x)[:, k] @ wide(w)[:, k].T / 32, x.shape[1])),
    ),
    "softmax": (lambda x, _: _causal(wide(x)).softmax(-1), _softmax),
    "attention": (_attention, _flash),
    "layer norm": (lambda x, _: torch.layer_norm(wide(x), x.shape[1:]), _layer_norm),
    "RoPE": (lambda x, _: _rope(x, torch.float64), lambda x, _: _rope(x, x.dtype)),
    "cumsum": (lambda x, _: wide(x).cumsum(-1), _scan),
}


def is_passed(operation: str, dtype: str, seed: int) -> bool:
    rng = np.random.default_rng([seed, DTYPES.index(dtype), list(REORDERINGS).index(operation)])
    rows, columns = rng.integers(16, 96), 2 * rng.integers(16, 128)
    outlier = 10 ** rng.uniform(0, 1.5 if "8" in dtype else 2 if dtype == "float16" else 4)
    inputs = [activations(rng, rows, columns, dtype, outlier) for _ in range(2)]
    first, second = REORDERINGS[operation]
    return passes(lambda *x: stored(first(*x), dtype), lambda *x: stored(second(*x), dtype), *inputs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts: dict[str, Any] = {"seeds": options.seeds, "torch": torch.__version__}
    for name, holds, kinds in (("found", is_found, PLANTS), ("passed", is_passed, REORDERINGS)):
        counts[name] = {
            dtype: {kind: sum(holds(kind, dtype, seed) for seed in range(options.seeds)) for kind in kinds}
            for dtype in DTYPES
        }
        for dtype, row in counts[name].items():
            print(f"{name} {dtype}: {sum(row.values())} of {options.seeds * len(row)}", row)
    if options.out:
        options.out.write_text(json.dumps(counts, indent=1) + "\n")


if __name__ == "__main__":
    main()
