"""When MLX may round float32 operands to TF32."""

import mlx.core as mx
import pytest

from qsabench.machine.backend import may_use_tf32


@pytest.mark.parametrize(
    ("backend", "dtype", "matrix_units", "expected"),
    [
        ("metal", "float32", True, True),
        ("metal", "float32", False, False),
        ("cuda", "float32", False, True),
        ("cuda", "bfloat16", False, False),
        ("cpu", "float32", True, False),
    ],
)
def test_only_hardware_that_has_tf32_may_use_it(backend, dtype, matrix_units, expected, monkeypatch):
    monkeypatch.setattr("qsabench.machine.backend.is_tf32_enabled", lambda: True)
    monkeypatch.setattr(mx.metal, "is_nax_available", lambda: matrix_units, raising=False)
    assert may_use_tf32(backend, dtype) == expected


def test_the_variable_turns_tf32_off_where_mlx_has_no_config(monkeypatch):
    monkeypatch.delattr(mx, "config", raising=False)
    monkeypatch.setenv("MLX_ENABLE_TF32", "0")
    assert not may_use_tf32("cuda", "float32")


@pytest.mark.skipif(not hasattr(mx, "config"), reason="needs MLX 0.32.5")
def test_the_config_turns_tf32_off():
    with mx.config.scoped_update(MLX_ENABLE_TF32=0):
        assert not may_use_tf32("cuda", "float32")
