"""The best fusion of the preparation that this back end has."""

import os
import shutil
from dataclasses import dataclass

import mlx.core as mx

from qsabench.capture.preparation import Preparation, prepare
from qsabench.kernels.prepare import cuda, launch, metal
from qsabench.machine.backend import active_backend


@dataclass(frozen=True)
class Fusion:
    """`run` maps operands by name to contiguous head-major ones. `warning` says why it is no kernel."""

    run: launch.Fused
    implementation: str
    warning: str | None = None


def fuse(operands: launch.Operands, preparation: Preparation) -> Fusion:
    """A hand-written kernel for operands like these, or else `mx.compile`."""
    backend, problem = active_backend(), None
    if backend == "cuda" and not (problem := launch.unsupported(operands)):
        return Fusion(cuda.fuse(operands, preparation), "CUDA kernel")
    if backend == "metal" and not (
        problem := launch.unsupported(operands) or metal.probe(operands, preparation)
    ):
        return Fusion(metal.fuse(operands, preparation), "Metal kernel")

    def compiled(given: launch.Operands) -> dict[str, mx.array]:
        return {name: mx.contiguous(prepare(name, x, preparation)) for name, x in given.items()}

    warning = problem and f"mx.compile stands in for the fused kernel, which cannot be used: {problem}"
    return Fusion(mx.compile(compiled), compile_label(), warning)


def compile_label() -> str:
    """What `mx.compile` amounts to here. It does not say when it gives up."""
    if "MLX_DISABLE_COMPILE" in os.environ:
        return "mx.compile (MLX_DISABLE_COMPILE is set, so nothing is fused)"
    if active_backend() == "cpu" and not shutil.which("g++"):
        return "mx.compile (no C++ compiler, so nothing is fused)"
    return "mx.compile (fuses only the elementwise parts)"
