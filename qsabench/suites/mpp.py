"""A sweep of tiled matmul kernels against MLX's own matmul."""

from dataclasses import replace
from functools import partial

import mlx.core as mx

import qsabench
from qsabench.kernels.matmul import fast, plain
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import QuantizedWeight, Weight
from qsabench.kernels.matmul.tiled import TiledKernel
from qsabench.machine.backend import has_matrix_units, may_use_tf32

OPERATORS = ("qkv", "out", "fc1", "fc2")
BITS = (8, 4)
GROUP_SIZES = (32, 64, 128)

# Outputs of `sample` that the CPU computes: several tiles and a ragged one, at a few GFLOP/s.
_CPU_OUTPUTS = 72
# TF32 keeps 10 bits of each float32 operand. MLX uses it where the GPU has it, and the kernels do not.
_TF32 = qsabench.Tolerance(relative_rmse=2**-9)


@qsabench.benchmark(operator=["fc1", "fc2"])
def mpp(
    capture: qsabench.Capture,
    backend: str,
    operator: str,
    bits: int | None = None,
    group_size: int = 64,
    kernel: str | None = None,
) -> qsabench.Case:
    """Y = X · Wᵀ for a linear layer. With `bits`, W is quantised and each call decodes it."""
    _choose("operator", operator, OPERATORS)
    _choose("group_size", group_size, GROUP_SIZES)
    capture = capture.sized_for(backend)
    outputs, depth = capture.weight_shape(operator)
    if backend == "cpu" and capture.name == "sample":
        outputs = _CPU_OUTPUTS
        capture.note(f"Only the first {outputs} outputs are computed.")
    if bits is not None:
        _choose("bits", bits, BITS)
        if depth % group_size:
            raise qsabench.InputError(
                f"{operator} is {depth} wide, which group_size={group_size} does not divide."
            )

    def inputs() -> tuple[mx.array, Weight]:
        x, weight = capture[operator], capture.weight(operator)[:outputs]
        if backend == "cpu" and bits is not None:
            capture.note("In float32: MLX's quantised matmul on the CPU also adds up in its input's dtype.")
            x, weight = x.astype(mx.float32), weight.astype(mx.float32)
        return x, weight if bits is None else QuantizedWeight.of(weight, bits, group_size)

    candidates: dict[str, list[qsabench.Deferred | qsabench.Candidate]] = {
        each.name: [
            qsabench.Deferred(partial(_bound, each, config), params=_params(config))
            for config in each.configurations(depth, bits)
        ]
        for each in _swept(fast.tiled_kernels(backend, depth, bits), kernel)
    }
    if bits is not None:
        candidates["dequantize"] = [qsabench.Candidate(_decoded, implementation="mx.dequantize, then matmul")]
    return qsabench.Case(
        inputs=inputs,
        control=qsabench.Candidate(
            plain.matmul, implementation="mx.quantized_matmul" if bits else "mx.matmul"
        ),
        candidates=candidates,
        # Kernels round the decoded weights at different points, and so may differ by more than either errs.
        reference=_in_float32 if bits else None,
        # Scripts that read the reference result look for these there.
        flat_params=("operator", "tile", "simdgroups", "walk"),
        tolerance=_TF32 if may_use_tf32(backend, capture.dtype(operator)) else None,
        flops=2 * capture.shape(operator)[0] * outputs * depth,
        shape={
            "weights": f"q{bits}" if bits else "dense",
            "outputs": outputs,
            "depth": depth,
            "tokens": capture.shape(operator)[0],
        },
    )


def _choose(key: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices or not isinstance(value, type(choices[0])):
        raise qsabench.InputError(
            f"{key}={value} is not available. Choose from: {', '.join(map(str, choices))}."
        )


def _swept(kernels: dict[str, TiledKernel], named: str | None) -> list[TiledKernel]:
    if named is None:
        # MPP also runs on an M1 to M4, but no faster than the kernel that it otherwise supersedes.
        keep_all = mx.metal.is_available() and not has_matrix_units()
        return [kernel for kernel in kernels.values() if keep_all or not kernel.superseded()]
    _choose("kernel", named, tuple(kernels))
    return [kernels[named]]


def _params(config: TileConfig) -> dict[str, object]:
    return {"tile": config.tile, "simdgroups": config.simdgroups, "walk": config.walk}


def _decoded(x: mx.array, weight: QuantizedWeight) -> mx.array:
    return x @ weight.decode().T


def _in_float32(x: mx.array, weight: QuantizedWeight) -> mx.array:
    """Even as TF32, this keeps three more bits of each weight than bfloat16 does."""
    wide = replace(weight, scales=weight.scales.astype(mx.float32), biases=weight.biases.astype(mx.float32))
    return _decoded(x.astype(mx.float32), wide)


def _bound(kernel: TiledKernel, config: TileConfig, x: mx.array, weight: Weight) -> qsabench.Candidate:
    """A sweep ranks this very kernel, so a refusal is reported and nothing stands in."""
    refusal = kernel.refusal(x, weight, config)
    if refusal and refusal.probe_failed:
        raise RuntimeError(f"the {kernel.name} kernel failed its check on a small input: {refusal.reason}")
    if refusal:
        raise qsabench.Skip(refusal.reason)
    return qsabench.Candidate(kernel.bind(x, weight, config), implementation=kernel.label)
