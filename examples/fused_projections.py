"""One matmul for q, k and v, and one for an MLP's gate and up projections, dense or quantised.

qsabench model HuggingFaceTB/SmolLM2-135M-Instruct --patch examples/fused_projections.py
"""

import copy
import itertools
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


class Joined(nn.Module):
    """Several linear layers as one. Whichever `part` is asked for first computes them all."""

    def __init__(self, layers: list[Any]) -> None:
        super().__init__()
        self.layer = copy.copy(layers[0])
        for name in self.layer:
            self.layer[name] = mx.concatenate([each[name] for each in layers])
        self.cuts = tuple(itertools.accumulate(each.weight.shape[0] for each in layers[:-1]))
        self.last = SimpleNamespace(x=None, parts={})

    def part(self, index: int, x: mx.array) -> mx.array:
        last = self.last
        if last.x is not x or index not in last.parts:
            last.x, last.parts = x, dict(enumerate(mx.split(self.layer(x), self.cuts, axis=-1)))
        output = last.parts.pop(index)
        if not last.parts:
            last.x = None
        return output


class Part(nn.Module):
    def __init__(self, joined: Joined, index: int) -> None:
        super().__init__()
        self.joined, self.index = joined, index

    def __call__(self, x: mx.array) -> mx.array:
        return self.joined.part(self.index, x)


def can_join(layers: list[Any]) -> bool:
    kinds = {(type(each), *each, getattr(each, "bits", 0), getattr(each, "group_size", 0)) for each in layers}
    return len(kinds) == 1 and type(layers[0]) in (nn.Linear, nn.QuantizedLinear)


def patch(model: nn.Module) -> None:
    for module, names in itertools.product(model.modules(), GROUPS):
        if all(name in module for name in names) and can_join(layers := [module[name] for name in names]):
            joined = Joined(layers)
            for index, name in enumerate(names):
                module[name] = Part(joined, index)
