"""Every operator of the package with its definition, for code that lists or checks all kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.capture.preparation import Preparation, prepare
from qsabench.kernels.attention import plain as plain_attention
from qsabench.kernels.attention.fast import INT8_ATTENTION
from qsabench.kernels.dispatch import Operator
from qsabench.kernels.matmul.fast import MATMUL
from qsabench.kernels.matmul.linear import INT8_LAYERS, LAYERS
from qsabench.kernels.matmul.plain import Activation, Epilogue, Weight, decoded
from qsabench.kernels.norm.fast import MODULATED_NORM, MODULATED_NORM_INT8, QUANTIZE
from qsabench.kernels.norm.plain import modulated_norm
from qsabench.kernels.prepare.fused import PREPARE
from qsabench.kernels.prepare.launch import Operands
from qsabench.kernels.probe import KernelFunction
from qsabench.kernels.qsa import fast as qsa
from qsabench.kernels.qsa import plain as plain_qsa
from qsabench.kernels.silu_mul_fp8 import plain as plain_silu
from qsabench.kernels.silu_mul_fp8.kernel import SILU_MUL_FP8

# A call of the function that a kernel binds, and the outputs that the operator's definition gives for it.
Expectation = tuple[Callable[[KernelFunction], Sequence[mx.array]], Sequence[mx.array]]

_SCALE = 0.37


def _prepared(operands: Operands, preparation: Preparation) -> Expectation:
    expected = [prepare(name, x, preparation) for name, x in operands.items()]
    return lambda bound: list(map(bound(operands).get, operands)), expected


def _attended(q: mx.array, k: mx.array, v: mx.array, preparation: Preparation, *settings: Any) -> Expectation:
    expected = plain_attention.attention(q, k, v, preparation, *settings)
    return lambda bound: [bound(q, k, v, preparation)], [expected]


def _finished(epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array) -> Expectation:
    wide = x.astype(mx.float32) if isinstance(x, mx.array) else x.decode()
    expected = epilogue.apply(wide @ decoded(weight).astype(mx.float32).T, *operands)
    return lambda bound: [bound(x, weight, *operands)], [expected.astype(x.dtype)]


def _normed(x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float) -> Expectation:
    return lambda bound: [bound(x, weight, scale, shift)], [modulated_norm(x, weight, scale, shift, eps)]


def _rounded(expected: mx.array, *arrays: mx.array) -> Expectation:
    """A code may differ by one, which is within the limit for bfloat16."""
    return lambda bound: [bound(*arrays).decode().astype(mx.bfloat16)], [expected.astype(mx.bfloat16)]


def _quantised(x: mx.array, _config: object) -> Expectation:
    expected = plain_silu.silu_mul_fp8(x, _SCALE)
    return lambda bound: [plain_silu.snapped(bound(x, _SCALE), expected)], [expected]


def _as_plain(operation: str, *args: object) -> Expectation:
    def outputs(function: KernelFunction) -> Sequence[mx.array]:
        returned = function(*args)
        return returned if isinstance(returned, tuple) else [returned]

    return outputs, outputs(getattr(plain_qsa, operation))


# Each function takes the arguments that its operator chooses a kernel for.
EXPECTATIONS: dict[Operator[..., Any], Callable[..., Expectation]] = {
    PREPARE: _prepared,
    INT8_ATTENTION: _attended,
    MATMUL: lambda x, weight, _config: _finished(Epilogue.NONE, x, weight),
    **{operator: partial(_finished, epilogue) for epilogue, operator in LAYERS.items()},
    **{operator: partial(_finished, epilogue) for epilogue, operator in INT8_LAYERS.items()},
    MODULATED_NORM: _normed,
    MODULATED_NORM_INT8: lambda *args: _rounded(modulated_norm(*args), *args[:-1]),
    QUANTIZE: lambda x, _group: _rounded(x, x),
    SILU_MUL_FP8: _quantised,
    **{operator: partial(_as_plain, operation) for operation, operator in qsa.OPERATORS.items()},
}
OPERATORS = tuple(EXPECTATIONS)
