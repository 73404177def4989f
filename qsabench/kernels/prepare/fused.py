"""The fused preparation: one kernel where the back end has one, and `mx.compile` elsewhere."""

import os
import shutil

import mlx.core as mx

from qsabench.capture.preparation import OPERANDS, Angles, Preparation, Rope
from qsabench.kernels.dispatch import Choice, Operator
from qsabench.kernels.prepare import cpu, cuda, metal
from qsabench.kernels.prepare.launch import Fused, Operands, check_tables, plain
from qsabench.kernels.probe import noise
from qsabench.machine.backend import active_backend


def compile_label() -> str:
    """What `mx.compile` really does here. MLX gives no sign when it cannot fuse, so the label must."""
    if "MLX_DISABLE_COMPILE" in os.environ:
        return "mx.compile (MLX_DISABLE_COMPILE is set, so nothing is fused)"
    if active_backend() == "cpu" and not shutil.which("g++"):
        return "mx.compile (no C++ compiler, so nothing is fused)"
    return "mx.compile (fuses only the elementwise parts)"


def fallback_warning(choice: Choice[Fused]) -> str | None:
    """A warning if this back end has a kernel that could not be used. Having none is not worth one."""
    if choice.reason and PREPARE.kernels_for(active_backend()):
        return f"mx.compile stands in for the fused kernel, which cannot be used: {choice.reason}"
    return None


def _compiled(operands: Operands, preparation: Preparation, /) -> Choice[Fused]:
    check_tables(operands, preparation.rope)

    def run(given: Operands, constants: Preparation = preparation) -> dict[str, mx.array]:
        return {name: mx.contiguous(x) for name, x in plain(given, constants).items()}

    compiled = mx.compile(run)

    def fused(given: Operands, constants: Preparation | None = None, /) -> dict[str, mx.array]:
        return run(given, constants) if constants else compiled(given)

    return Choice(fused, compile_label())


def _example(_: object) -> tuple[Operands, Preparation]:
    tokens, heads, width = 19, 3, 128
    operands = {name: noise((tokens, heads, width), mx.bfloat16, ord(name)) for name in OPERANDS}
    norms = {name: noise((width,), mx.bfloat16, seed) for seed, name in enumerate("qk")}
    return operands, Preparation(norms, rope=Rope.from_angles(Angles(10_000.0), tokens, width // 2))


# `PREPARE.choose(operands, preparation).function` takes [tokens, heads, width] operands by name, and returns
# them normed, rotated and contiguous as [1, heads, tokens, width].
PREPARE: Operator[[Operands, Preparation], Fused] = Operator("prepare", _compiled, _example)
PREPARE.register(cuda.KERNEL)
PREPARE.register(metal.KERNEL)
PREPARE.register(cpu.KERNEL)
