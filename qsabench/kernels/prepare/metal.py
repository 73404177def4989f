"""The fused preparation on Apple GPUs."""

from functools import partial
from pathlib import Path

from qsabench.capture.preparation import Preparation
from qsabench.kernels.prepare import launch
from qsabench.kernels.probe import prefilled
from qsabench.kernels.source import kernel_from

_kernel = partial(
    kernel_from, Path(__file__).with_name("prepare.metal"), launch.INPUT_NAMES, launch.OUTPUT_NAMES
)


def fuse(operands: launch.Operands, preparation: Preparation) -> launch.Fused:
    """One launch that prepares operands like these."""
    return launch.bind(_kernel(), operands, preparation)


def probe(operands: launch.Operands, preparation: Preparation) -> str | None:
    """Why the kernel for operands like these fails on a few tokens, if it does."""

    def fuse_prefilled(few: launch.Operands, cut: Preparation) -> launch.Fused:
        return launch.bind(prefilled(_kernel()), few, cut)

    return launch.unsupported(operands, preparation) or launch.probe(fuse_prefilled, operands, preparation)


KERNEL = launch.PrepareKernel(
    backend="metal", label="Metal kernel", unsupported=launch.unsupported, probe=probe, bind=fuse
)
