"""Giving values to a new model's constant weights, which would hide what a patch does to them."""

import math
import zlib
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

_SPREAD = 0.25


def vary_constant_weights(model: Any, by_path: bool) -> int:
    """Move each float parameter that has one value throughout off it, and say how many there were.

    Unless the values are drawn `by_path`, they depend on the shape alone, and so survive a renaming.
    """
    floats: list[tuple[str, Any]] = [
        (path, array)
        for path, array in dict(tree_flatten(model.parameters())).items()
        if array.size and mx.issubdtype(array.dtype, mx.floating)
    ]
    # Two elements tell most weights from constants, which saves reading them.
    alike = [array[(0,) * array.ndim] == array[(-1,) * array.ndim] for _, array in floats]
    mx.eval(alike)
    floats = [each for each, is_alike in zip(floats, alike, strict=True) if is_alike]
    ends = [(array.min(), array.max()) for _, array in floats]
    mx.eval(ends)
    varied: dict[int, mx.array] = {}
    for (path, array), (least, most) in zip(floats, ends, strict=True):
        value = float(least)
        is_constant = value == float(most) and math.isfinite(value) and (array.size > 1 or value in (0, 1))
        if is_constant and id(array) not in varied:
            varied[id(array)] = _varied(array, value, path if by_path else "")
    if varied:
        model.update(
            tree_unflatten([(path, varied[id(each)]) for path, each in floats if id(each) in varied])
        )
    return len(varied)


def _varied(array: mx.array, value: float, name: str) -> mx.array:
    generator = np.random.default_rng(zlib.crc32(f"{name}{list(array.shape)}".encode()))
    noise = 2 * generator.random(array.shape, np.float32) - 1
    # A matrix of zeros gets the size that a new linear layer has.
    fan_in = math.prod(array.shape[1:]) if len(array.shape) > 1 and array.shape[0] > 1 else 1
    spread = _SPREAD * abs(value) or min(_SPREAD, fan_in**-0.5)
    return mx.array(np.asarray(value + spread * noise, np.float32)).astype(array.dtype)
