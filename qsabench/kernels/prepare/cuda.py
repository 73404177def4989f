"""The fused preparation on NVIDIA GPUs."""

from functools import cache, partial
from pathlib import Path

from qsabench.capture.preparation import Preparation
from qsabench.kernels.prepare import launch
from qsabench.kernels.source import kernel_from

_SOURCE = Path(__file__).with_name("prepare.cu")
_kernel = cache(
    partial(kernel_from, _SOURCE, launch.INPUT_NAMES, launch.OUTPUT_NAMES, ensure_row_contiguous=False)
)


def fuse(operands: launch.Operands, preparation: Preparation, token_major: bool = False) -> launch.Fused:
    """One launch that prepares operands like these, at any strides."""
    return launch.bind(_kernel(), operands, preparation, token_major)


KERNEL = launch.PrepareKernel(
    backend="cuda",
    label="CUDA kernel",
    unsupported=launch.unsupported,
    bind=fuse,
    bind_token_major=partial(fuse, token_major=True),
)
