"""The fused preparation on NVIDIA GPUs."""

from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.capture.preparation import Preparation
from qsabench.kernels.prepare import launch
from qsabench.kernels.source import read_source


def fuse(operands: launch.Operands, preparation: Preparation, token_major: bool = False) -> launch.Fused:
    """One launch that prepares operands like these, at any strides."""
    return launch.bind(_kernel(), operands, preparation, token_major)


@cache
def _kernel() -> Any:
    source = read_source(Path(__file__).with_name("prepare.cu"))
    return mx.fast.cuda_kernel(
        "qsabench_prepare",
        launch.INPUT_NAMES,
        launch.OUTPUT_NAMES,
        source.body,
        source.header,
        ensure_row_contiguous=False,
    )


KERNEL = launch.PrepareKernel(
    backend="cuda",
    label="CUDA kernel",
    unsupported=launch.unsupported,
    bind=fuse,
    bind_token_major=partial(fuse, token_major=True),
)
