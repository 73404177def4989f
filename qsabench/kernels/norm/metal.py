"""The passes over rows on Apple GPUs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.kernels.norm import launch, plain
from qsabench.kernels.probe import KernelFunction, check, noise, prefilled
from qsabench.kernels.source import kernel_from

_PROBE_ROWS = 3


def probe(
    x: mx.array,
    weight: mx.array,
    scale: mx.array,
    shift: mx.array,
    eps: float,
    index: mx.array | None = None,
    rounded: bool = False,
) -> str | None:
    """Why the norm for this width and dtype fails on a few rows, if it does."""
    width, picks = x.shape[-1], mx.array([1, 0, 1]) if scale.size > x.shape[-1] else None
    modulation = (width,) if picks is None else (2, width)
    shapes = [(_PROBE_ROWS, width), (width,), modulation, modulation]
    rows, weight, scale, shift = (noise(shape, x.dtype, seed) for seed, shape in enumerate(shapes))
    norm = launch.bind_norm(_prefilled(rounded), rows, weight, scale, shift, eps, picks, rounded)
    expected = plain.modulated_norm(rows, weight, scale, shift, eps, picks)
    return _check(lambda: norm(rows, weight, scale, shift, picks), expected, rounded)


def probe_quantize(x: mx.array, group: int) -> str | None:
    rows = noise((_PROBE_ROWS, x.shape[-1]), x.dtype, seed=0)
    return _check(
        lambda: launch.bind_quantize(_prefilled(rounded=True), rows, group)(rows), rows, rounded=True
    )


def _check(run: Callable[[], Any], expected: mx.array, rounded: bool) -> str | None:
    if not rounded:
        return check(lambda: [run()], [expected])
    # As bfloat16, whose limit leaves room for the rounding to int8.
    return check(lambda: [run().decode().astype(mx.bfloat16)], [expected.astype(mx.bfloat16)])


def _prefilled(rounded: bool) -> KernelFunction:
    # No code is -128.
    return prefilled(_kernel(), -128) if rounded else prefilled(_kernel())


def _kernel() -> KernelFunction:
    return kernel_from(Path(__file__).with_name("norm.metal"), launch.INPUT_NAMES, launch.OUTPUT_NAMES)


_UNPROBED = launch.RowKernels.of("metal", "Metal kernel", _kernel)
KERNELS = launch.RowKernels(
    norm=replace(_UNPROBED.norm, probe=probe),
    norm_int8=replace(_UNPROBED.norm_int8, probe=partial(probe, rounded=True)),
    quantize=replace(_UNPROBED.quantize, probe=probe_quantize),
)
