"""A sweep of tiled matmul kernels against MLX's own matmul."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx

import qsabench
from qsabench.kernels.int8 import Int8Activation, Int8Weight, group_for
from qsabench.kernels.matmul import fast, plain, routes
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.linear import linear
from qsabench.kernels.matmul.plain import Activation, Epilogue, QuantizedWeight, Weight
from qsabench.kernels.matmul.tiled import Product, TiledKernel
from qsabench.kernels.norm.fast import quantize_int8
from qsabench.machine.backend import has_matrix_units, may_use_tf32
from qsabench.suites.quantisation import BITS, GROUP_SIZES, quantisation

OPERATORS = ("qkv", "out", "fc1", "fc2")

# Outputs of `sample` that the CPU computes: several tiles and a ragged one, at a few GFLOP/s.
_CPU_OUTPUTS = 72
# TF32 keeps 10 bits of each float32 operand. MLX uses it where the GPU has it, and the kernels do not.
_TF32 = qsabench.Tolerance(relative_rmse=2**-9)
# Rounding both operands to int8 costs 1.0% to 1.5% on the built-in captures.
_INT8 = qsabench.Tolerance(relative_rmse=0.02)


@qsabench.benchmark(operator=["fc1", "fc2"])
def mpp(
    capture: qsabench.Capture,
    backend: str,
    operator: str,
    bits: int | None = None,
    group_size: int | None = None,
    kernel: str | None = None,
    int8: bool = False,
) -> qsabench.Case:
    """Y = X · Wᵀ for a linear layer. With `bits`, W is quantised and each call decodes it.

    With `int8`, W is rounded to rotated int8 beforehand, and X in each call.
    """
    _choose("operator", operator, OPERATORS)
    bits, group_size = quantisation(capture, bits, group_size)
    _choose("group_size", group_size, GROUP_SIZES)
    _choose("int8", int8, (False, True))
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

    if int8:
        group_for(depth)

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
        for each in _swept(fast.tiled_kernels(backend, depth, bits, int8), kernel)
    }
    if int8 and (backend == "cpu" or not candidates):
        candidates["int8"] = [qsabench.Deferred(_plain_int8)]
    elif bits is not None and not int8:
        candidates["dequantize"] = [qsabench.Candidate(_decoded, implementation="mx.dequantize, then matmul")]
    control = qsabench.Candidate(plain.matmul, implementation="mx.quantized_matmul" if bits else "mx.matmul")
    kind = "int8" if int8 else f"q{bits}" if bits else "dense"
    return qsabench.Case(
        inputs=inputs,
        control=control,
        candidates=candidates,
        # A table must be able to say that no kernel gains. MLX has no int8 form to compete.
        space=_space(candidates if int8 else {routes.STOCK: [control]} | candidates),
        # Kernels round the decoded weights at different points, and so may differ by more than either errs.
        reference=_in_float32 if bits else None,
        # Scripts that read the reference result look for these there.
        flat_params=("operator", "tile", "simdgroups", "walk"),
        tolerance=_INT8 if int8 else _TF32 if may_use_tf32(backend, capture.dtype(operator)) else None,
        flops=2 * capture.shape(operator)[0] * outputs * depth,
        shape=routes.shape_key(kind, Epilogue.NONE, outputs, depth, capture.shape(operator)[0]),
    )


def _space(candidates: Mapping[str, Sequence[qsabench.Deferred | qsabench.Candidate]]) -> qsabench.Space:
    listed = [
        ({"variant": name, **entry.params}, entry)
        for name, entries in candidates.items()
        for entry in entries
    ]
    entries = {json.dumps(config, sort_keys=True): entry for config, entry in listed}
    return qsabench.Space(
        lambda config: entries[json.dumps(config, sort_keys=True)], configs=[config for config, _ in listed]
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


def _plain_int8(_x: mx.array, weight: Weight) -> qsabench.Candidate:
    rounded = _in_int8(weight)
    return qsabench.Candidate(lambda x, _: linear(x, rounded), implementation="rotated int8 in plain MLX")


def _in_int8(weight: Weight) -> Int8Weight:
    rounded = Int8Weight.of(plain.decoded(weight))
    mx.eval(plain.arrays_of(rounded))
    return rounded


def _bound(kernel: TiledKernel, config: TileConfig, x: mx.array, weight: Weight) -> qsabench.Candidate:
    if not kernel.int8:
        return qsabench.Candidate(_product(kernel, config, x, weight), implementation=kernel.label)
    rounded = _in_int8(weight)
    product = _product(kernel, config, Int8Activation.of(x), rounded)
    return qsabench.Candidate(lambda x, _: product(quantize_int8(x), rounded), implementation=kernel.label)


def _product(kernel: TiledKernel, config: TileConfig, x: Activation, weight: Weight) -> Product:
    """A sweep ranks this very kernel, so a refusal is reported and nothing stands in."""
    refusal = kernel.refusal(x, weight, config)
    if refusal and refusal.probe_failed:
        raise RuntimeError(f"the {kernel.name} kernel failed its check on a small input: {refusal.reason}")
    if refusal:
        raise qsabench.Skip(refusal.reason)
    return kernel.bind(x, weight, config)
