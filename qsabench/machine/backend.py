"""Which of MLX's back ends is in use."""

import os
import re
from functools import cache
from importlib import import_module
from typing import Any, Literal

Backend = Literal["metal", "cuda", "cpu"]

_M5_GENERATION = 17


def active_backend() -> Backend:
    """The back end of MLX's default device."""
    mx = _mlx()
    if mx.default_device().type == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def has_matrix_units() -> bool:
    """Whether this is a Mac on which MLX multiplies with the GPU's matrix units: an M5 or later."""
    mx = _mlx()
    if hasattr(mx.metal, "is_nax_available"):
        return bool(mx.metal.is_nax_available())
    # MLX 0.32.4 does not say.
    generation = re.match(r"applegpu_g(\d+)", str(device_info().get("architecture")))
    return generation is not None and int(generation[1]) >= _M5_GENERATION


def may_use_tf32(backend: str, dtype: str) -> bool:
    """Whether MLX's matmuls and attention may cut operands of this dtype to TF32."""
    if backend == "cpu" or dtype != "float32":
        return False
    return is_tf32_enabled() and (backend != "metal" or has_matrix_units())


def is_tf32_enabled() -> bool:
    """MLX's setting `MLX_ENABLE_TF32`, which `mx.config` can change from 0.32.5."""
    mx = _mlx()
    if hasattr(mx, "config"):
        return bool(mx.config.get("MLX_ENABLE_TF32", 1))
    return os.environ.get("MLX_ENABLE_TF32") != "0"


def device_info() -> dict[str, Any]:
    return dict(_mlx().device_info())


def use_cpu() -> None:
    mx = _mlx()
    mx.set_default_device(mx.Device(mx.cpu))


@cache
def _mlx() -> Any:
    """`mlx.core`, imported on use so that a command that computes nothing does not load it."""
    return import_module("mlx.core")
