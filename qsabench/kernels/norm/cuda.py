"""The modulated norm on NVIDIA GPUs."""

from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.kernels.norm import launch
from qsabench.kernels.source import read_source


def bind(x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float) -> launch.Norm:
    return launch.bind(_kernel(), x, eps)


@cache
def _kernel() -> Any:
    source = read_source(Path(__file__).with_name("norm.cu"))
    return mx.fast.cuda_kernel("qsabench_norm", launch.INPUT_NAMES, ["y"], source.body, source.header)


KERNEL = launch.NormKernel(backend="cuda", label="CUDA kernel", unsupported=launch.unsupported, bind=bind)
