"""Which of MLX's back ends is in use."""

from typing import Literal

import mlx.core as mx

Backend = Literal["metal", "cuda", "cpu"]


def active_backend() -> Backend:
    """The back end of MLX's default device."""
    if mx.default_device().type == mx.DeviceType.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"
