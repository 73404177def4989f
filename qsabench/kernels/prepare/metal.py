"""The fused preparation on Apple GPUs."""

from dataclasses import replace
from pathlib import Path
from typing import cast

import mlx.core as mx

from qsabench.capture.preparation import Preparation, Rope, prepare
from qsabench.kernels.prepare import launch
from qsabench.kernels.probe import KernelFunction, check, noise, prefilled
from qsabench.kernels.source import read_source

# Odd, so that the last threadgroup is partly empty whatever the head width.
_PROBE_TOKENS = 19


def fuse(operands: launch.Operands, preparation: Preparation) -> launch.Fused:
    """One launch that prepares operands like these."""
    return launch.bind(_kernel(), operands, preparation)


def probe(operands: launch.Operands, preparation: Preparation) -> str | None:
    """Why the kernel for operands like these fails on a few tokens, if it does."""
    if reason := launch.unsupported(operands, preparation):
        return reason
    few = {
        name: noise((min(x.shape[0], _PROBE_TOKENS), *x.shape[1:]), x.dtype, seed)
        for seed, (name, x) in enumerate(operands.items())
    }
    if rope := preparation.rope:
        tables = Rope(rope.cos[:_PROBE_TOKENS], rope.sin[:_PROBE_TOKENS], rope.interleaved)
        preparation = replace(preparation, rope=tables)

    def run() -> list[mx.array]:
        outputs = launch.bind(prefilled(_kernel()), few, preparation)(few)
        return [outputs[name] for name in few]

    return check(run, [prepare(name, x, preparation) for name, x in few.items()])


def _kernel() -> KernelFunction:
    source = read_source(Path(__file__).with_name("prepare.metal"))
    kernel = mx.fast.metal_kernel(
        "qsabench_prepare", launch.INPUT_NAMES, launch.OUTPUT_NAMES, source.body, source.header
    )
    return cast(KernelFunction, kernel)


KERNEL = launch.PrepareKernel(
    backend="metal", label="Metal kernel", unsupported=launch.unsupported, probe=probe, bind=fuse
)
