"""Each registered kernel against its operator's definition, for `qsabench doctor`. It is no scenario."""

from typing import Any

import mlx.core as mx

from qsabench.checks.poison import poison_free_buffers
from qsabench.kernels.dispatch import Kernel, Operator
from qsabench.kernels.probe import Defect, check
from qsabench.kernels.registry import EXPECTATIONS, OPERATORS
from qsabench.machine.backend import active_backend
from qsabench.result.checkup import Finding

_MEANT_FOR = {"metal": "Apple GPUs", "cuda": "NVIDIA GPUs", "cpu": "MLX's CPU back end"}


def kernel_names() -> list[str]:
    """In the order of `check_kernel`'s index."""
    return [_name(operator, kernel) for operator, kernel in _registered()]


def check_kernel(index: int) -> Finding:
    """Probe, compile and run one kernel on its operator's example."""
    operator, kernel = _registered()[index]
    name = _name(operator, kernel)
    if kernel.backend != active_backend():
        meant_for = _MEANT_FOR.get(kernel.backend, kernel.backend)
        return Finding(kind="kernel", name=name, status="skipped", detail=f"for {meant_for}")
    example = operator.example(kernel)
    if refusal := kernel.refusal(*example):
        broken = refusal.probe_failed or isinstance(refusal.reason, Defect)
        return Finding(
            kind="kernel", name=name, status="failed" if broken else "skipped", detail=refusal.reason
        )
    # On the CPU, because a GPU may round float32 operands to TF32, and compiles some operations slowly.
    with mx.stream(mx.cpu):
        call, expected = EXPECTATIONS[operator](*example)
    poison_free_buffers(expected)
    problem = check(lambda: call(kernel.bind(*example)), expected)
    return Finding(kind="kernel", name=name, status="failed" if problem else "ok", detail=problem)


def _registered() -> list[tuple[Operator[..., Any], Kernel[..., Any]]]:
    """This machine's own kernels come first."""
    pairs = [(operator, kernel) for operator in OPERATORS for kernel in operator.kernels]
    return sorted(pairs, key=lambda pair: (pair[1].backend != active_backend(), pair[1].backend))


def _name(operator: Operator[..., Any], kernel: Kernel[..., Any]) -> str:
    return f"{operator.name}: {kernel.label}"
