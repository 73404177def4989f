"""A tiny denoiser with its samplers, and a lossy comparison of it in this process."""

from qsabench.jobs.lossy.summary import summed_up
from qsabench.lossy.setting import Setting
from qsabench.lossy.work import Loop
from qsabench.models.request import ModelRequest

TOY = """
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64)

    def __call__(self, x):
        return x + self.down(nn.silu(self.up(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = [Block() for _ in range(3)]

    def __call__(self, x):
        return self.denoise(x)

    def denoise(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def build():
    model = Net()
    model.blocks[1].down.weight *= 6
    return model, (mx.random.normal((12, 64)),)


def seeds_itself():
    mx.random.seed(5)
    return build()


def sample(model, x):
    with Path("loops").open("a") as file:
        file.write(".")
    for _ in range(4):
        x -= 0.2 * model(x) + 0.01 * mx.random.normal(x.shape)
        yield x
    yield mx.tanh(x).reshape(16, 16, 3)


def by_method(model, x):
    for _ in range(4):
        x = x - 0.2 * model.denoise(x)
        yield {"video": x[:8], "audio": x[8:], "note": "text"}


def unseeded(model, x):
    yield model(x + mx.array(np.random.default_rng().standard_normal(x.shape, np.float32)))


def compiled(model, x):
    step = mx.compile(model)
    for _ in range(4):
        yield (x := x - 0.2 * step(x))


def once(model, x):
    yield model(x)


def plain(model, x):
    return model(x)


def empty(model, x):
    yield from ()


def no_inputs(model):
    yield 1
"""
QUANTISE = """
import mlx.nn as nn

def patch(model, bits=4):
    nn.quantize(model, 32, bits)
"""


def setting_of(patch, loop="sample", build="build", tolerance=None):
    asked = ModelRequest.of({"model": f"toy.py:{build}"}, tolerance)
    return Setting(asked, Loop.named(f"toy.py:{loop}", asked.loaded), patch)


def pairs_of(setting, seeds=(0, 1)):
    return [setting.pair(seed, ["control", "candidate"], with_floor=True) for seed in seeds]


def quality_from(pairs):
    return summed_up(pairs, [pair.floor for pair in pairs])
