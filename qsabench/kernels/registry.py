"""Every operator of the package, for code that lists or checks all kernels."""

from typing import Any

from qsabench.kernels.dispatch import Operator
from qsabench.kernels.matmul.fast import MATMUL
from qsabench.kernels.prepare.fused import PREPARE
from qsabench.kernels.qsa import fast as qsa
from qsabench.kernels.silu_mul_fp8.kernel import SILU_MUL_FP8

OPERATORS: tuple[Operator[..., Any], ...] = (PREPARE, MATMUL, SILU_MUL_FP8, *qsa.OPERATORS.values())
