"""The modulated norm on Apple GPUs."""

from pathlib import Path
from typing import cast

import mlx.core as mx

from qsabench.kernels.norm import launch, plain
from qsabench.kernels.probe import KernelFunction, check, noise, prefilled
from qsabench.kernels.source import read_source

_PROBE_ROWS = 3


def bind(x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float) -> launch.Norm:
    return launch.bind(_kernel(), x, eps)


def probe(x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float) -> str | None:
    """Why the kernel for this width and dtype fails on a few rows, if it does."""
    rows = noise((_PROBE_ROWS, x.shape[-1]), x.dtype, seed=0)
    weight, scale, shift = (noise(x.shape[-1:], x.dtype, seed) for seed in (1, 2, 3))
    return check(
        lambda: [launch.bind(prefilled(_kernel()), rows, eps)(rows, weight, scale, shift)],
        [plain.modulated_norm(rows, weight, scale, shift, eps)],
    )


def _kernel() -> KernelFunction:
    source = read_source(Path(__file__).with_name("norm.metal"))
    kernel = mx.fast.metal_kernel("qsabench_norm", launch.INPUT_NAMES, ["y"], source.body, source.header)
    return cast(KernelFunction, kernel)


KERNEL = launch.NormKernel(
    backend="metal", label="Metal kernel", unsupported=launch.unsupported, probe=probe, bind=bind
)
