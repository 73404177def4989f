"""The passes over rows on NVIDIA GPUs."""

from functools import cache
from pathlib import Path
from typing import Any

from qsabench.kernels.norm import launch
from qsabench.kernels.source import kernel_from


@cache
def _kernel() -> Any:
    return kernel_from(Path(__file__).with_name("norm.cu"), launch.INPUT_NAMES, launch.OUTPUT_NAMES)


KERNELS = launch.RowKernels.of("cuda", "CUDA kernel", _kernel)
