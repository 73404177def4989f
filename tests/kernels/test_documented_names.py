"""The names of the kernels that released docs, workflows and benchmarks use. None may go away."""

import pkgutil

import pytest

from qsabench.kernels import qsa
from qsabench.kernels.registry import OPERATORS

OPERATIONS = "norm_rotate pool scores top_blocks select attend"
NAMES = {
    "probe": "check prefilled noise",
    "prepare.metal": "probe",
    "matmul.metal": "mpp_unavailable probe",
    "qsa.plain": "norm_rotate pool scores top_blocks attend",
    "qsa.fast": f"{OPERATIONS} KERNELS OPERATORS choose register",
    "qsa.cuda": f"{OPERATIONS} unsupported",
    "qsa.metal": f"{OPERATIONS} unsupported probe",
    "silu_mul_fp8.kernel": "silu_mul_fp8 bind unsupported implementation precompile",
    "silu_mul_fp8.config": "DEFAULT space SiluConfig.from_fields SiluConfig.to_fields",
    "silu_mul_fp8.plain": "silu_mul_fp8 agree steps MOST_DIFFERING",
    "silu_mul_fp8.metal": "probe",
}
QSA = """Attention AttentionCache Budgets CompiledIndexer Config Dense Indexer IndexerCache Kernels Lane Mode
Quantized Rotation Routing Selection Weights attend_selection select"""
GPU_LABELS = {"CUDA kernel", "Metal kernel"}
LABELS = {
    "prepare": GPU_LABELS,
    "matmul": {
        *(f"CUDA kernel {name}" for name in ("wgmma", "decode_then_wgmma", "wgmma_fused")),
        *(f"Metal kernel {name}" for name in ("mpp", "simdgroup")),
        "MLX operations, by tile",
    },
    "silu_mul_fp8": GPU_LABELS | {"MLX operations, tile by tile"},
    **{f"qsa.{operation}": GPU_LABELS for operation in OPERATIONS.split()},
}


@pytest.mark.parametrize("module", NAMES)
def test_import_paths(module):
    for name in NAMES[module].split():
        assert pkgutil.resolve_name(f"qsabench.kernels.{module}:{name}") is not None


def test_the_names_of_qsa():
    assert set(QSA.split()) <= set(qsa.__all__) <= set(vars(qsa))


@pytest.mark.parametrize("module", ["cuda", "metal"])
def test_no_submodule_hides_a_function(module):
    for name in NAMES[f"qsa.{module}"].split():
        assert callable(pkgutil.resolve_name(f"qsabench.kernels.qsa.{module}:{name}"))


@pytest.mark.parametrize("name", LABELS)
def test_implementation_labels(name):
    (operator,) = (operator for operator in OPERATORS if operator.name == name)
    assert LABELS[name] <= {kernel.label for kernel in operator.kernels}
