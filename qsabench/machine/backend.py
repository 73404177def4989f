"""Which of MLX's back ends is in use."""

import os
from typing import Any, Literal

Backend = Literal["metal", "cuda", "cpu"]


def active_backend() -> Backend:
    """The back end of MLX's default device."""
    # Imported on use, here and in the rest of the harness, so that only a worker pays for loading MLX.
    import mlx.core as mx

    if mx.default_device().type == mx.DeviceType.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def may_use_tf32(backend: str, dtype: str) -> bool:
    """Whether MLX's matmuls and attention may cut operands of this dtype to TF32."""
    return backend != "cpu" and dtype == "float32" and os.environ.get("MLX_ENABLE_TF32") != "0"


def device_info() -> dict[str, Any]:
    import mlx.core as mx

    return dict(mx.device_info())


def use_cpu() -> None:
    import mlx.core as mx

    mx.set_default_device(mx.Device(mx.cpu))
