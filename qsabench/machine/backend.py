"""Which of MLX's back ends is in use."""

import os
from typing import Literal

import mlx.core as mx

Backend = Literal["metal", "cuda", "cpu"]


def active_backend() -> Backend:
    """The back end of MLX's default device."""
    if mx.default_device().type == mx.DeviceType.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def may_use_tf32(backend: str, dtype: str) -> bool:
    """Whether MLX's matmuls and attention may cut operands of this dtype to TF32."""
    return backend != "cpu" and dtype == "float32" and os.environ.get("MLX_ENABLE_TF32") != "0"
