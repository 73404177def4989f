"""How often a lossy comparison is right, on seeded models where the answer is known.

    python benchmarks/lossy_rates.py --out results/cpu-lossy-rates.json

It times nothing, so the machine need not be quiet.
"""

import argparse
import gc
import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

import qsabench
from qsabench.jobs.lossy.summary import summed_up
from qsabench.lossy.by_module import effects_by_module
from qsabench.lossy.choosing import modules_to_spare
from qsabench.lossy.setting import Setting
from qsabench.lossy.work import Loop
from qsabench.models.request import ModelRequest

WIDTH, DEPTH, STEPS, SEEDS, UNSEEN_SEEDS = 64, 6, 8, 3, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def __call__(self, x):
        return x + self.down(nn.silu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [Block() for _ in range(DEPTH)]

    def __call__(self, x):
        h = x
        for block in self.blocks:
            h = block(h)
        return h - x


def build(weights=0, dtype="float32", sensitive=None):
    """The `sensitive` block's first layer has large weights on an input that is always zero.

    They change nothing in the stock model, and take the range that rounding needs for the other weights.
    """
    x = mx.random.normal((16, WIDTH))
    mx.random.seed(1000 + weights)
    model = Net()
    if sensitive is not None:
        model.blocks[sensitive].norm.weight[0] = 0
        model.blocks[sensitive].up.weight[:, 0] = 0.75
    model.set_dtype(getattr(mx, dtype))
    return model, (x.astype(getattr(mx, dtype)),)


def sample(model, x):
    for _ in range(STEPS):
        x = x - model(x) / 4 + 0.05 * mx.random.normal(x.shape, x.dtype)
        yield x


def unstable_sample(model, x):
    """It magnifies any change at every step."""
    for _ in range(2 * STEPS):
        x = mx.sin(x + 4 * model(x))
        yield x


def four_bits(model):
    nn.quantize(model, 64, 4)


def in_halves(model):
    """The same sums in another order."""

    def split(layer):
        half, weight = WIDTH // 2, layer.weight
        return lambda x: x[:, :half] @ weight[:, :half].T + x[:, half:] @ weight[:, half:].T + layer.bias

    for path in ("blocks.*.up", "blocks.*.down"):
        qsabench.replace_modules(model, path, split)


def written_out(model):
    """Each norm and activation from its definition, rounded after every operation."""

    def plain(block):
        def call(x):
            h = block.up(x * mx.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * block.norm.weight)
            return x + block.down(h / (1 + mx.exp(-h)))

        return call

    qsabench.replace_modules(model, "blocks.*", plain)


def setting_of(patch, sampler="sample", tolerance=None, **arguments):
    written = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    asked = ModelRequest.of({"model": f"{__file__}:build({written})"}, tolerance)
    return Setting(asked, Loop.named(f"{__file__}:{sampler}", asked.loaded), patch)


def quality_of(setting, seeds):
    pairs = [setting.pair(seed, ["control", "candidate"], with_floor=True) for seed in seeds]
    return summed_up(pairs, [pair.floor for pair in pairs])


def outcome(stages):
    try:
        while True:
            next(stages)
    except StopIteration as end:
        return end.value


def floors(runs):
    rows = []
    for sampler in ("sample", "unstable_sample"):
        for dtype in ("float32", "bfloat16"):
            for patch in (in_halves, written_out, four_bits):
                found = [
                    quality_of(setting_of(patch, sampler, weights=run, dtype=dtype), range(run, run + SEEDS))
                    for run in range(runs)
                ]
                times = [float(f"{each.times_floor:.3g}") for each in found]
                row = {"sampler": sampler, "dtype": dtype, "patch": patch.__name__}
                within = sum(each.within_floor for each in found)
                rows.append(row | {"within": within, "times_floor": [min(times), max(times)]})
                print(rows[-1], flush=True)
    return rows


def sparing(runs):
    """Each tolerance is a share of the whole patch's error, so that some modules have to be spared."""
    first, met, spared = 0, 0, []
    for run in range(runs):
        model = {"weights": run, "sensitive": run % DEPTH}
        setting = setting_of(four_bits, **model)
        ranked = [each.path for each in outcome(effects_by_module(setting, 0))]
        first += ranked[0] == f"blocks.{run % DEPTH}.up"
        limit = quality_of(setting, [0]).relative_rmse * (0.4 + 0.1 * (run % 5))
        tolerance = qsabench.Tolerance(relative_rmse=limit)
        paths = outcome(
            modules_to_spare(setting_of(four_bits, tolerance=tolerance, **model), ranked, 0, SEEDS)
        )
        emitted = setting_of(lambda net, paths=paths: qsabench.patch_except(net, four_bits, paths), **model)
        unseen = [emitted.pair(100 + at, ["control", "candidate"], False) for at in range(UNSEEN_SEEDS)]
        met += sum(pair.apart.result.relative_rmse <= limit for pair in unseen)
        spared.append(len(paths))
    found = {"sensitive_first": first, "unseen_seeds": runs * UNSEEN_SEEDS, "within_tolerance": met}
    return found | {"patched_modules": 2 * DEPTH, "spared": spared}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--out", type=Path)
    given = parser.parse_args()
    # As in a worker, where the collection before each run then skips the libraries.
    gc.freeze()
    found = {"runs": given.runs, "floors": floors(given.runs), "sparing": sparing(given.runs)}
    print(found["sparing"])
    if given.out:
        given.out.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
