"""What the CUDA kernels need to know about the GPU that MLX is using."""

from collections.abc import Callable

import mlx.core as mx

from qsabench.kernels import nvrtc
from qsabench.machine.backend import active_backend

AMPERE, HOPPER = (8, 0), (9, 0)


def capability() -> tuple[int, int]:
    """The compute capability, such as (9, 0). Asking is slow, so callers on a hot path keep the answer."""
    info = mx.device_info()
    return int(info["compute_capability_major"]), int(info["compute_capability_minor"])


def hopper_unavailable() -> str | None:
    """Why a kernel written for Hopper cannot be compiled and run here, or None if it can."""
    return _unavailable(lambda found: found == HOPPER, "a Hopper GPU (compute capability 9.0)")


def ampere_unavailable() -> str | None:
    """The same for a kernel that uses nothing newer than Ampere has."""
    return _unavailable(lambda found: found >= AMPERE, "compute capability 8.0 or later")


def _unavailable(suits: Callable[[tuple[int, int]], bool], wanted: str) -> str | None:
    if active_backend() != "cuda":
        return "needs an NVIDIA GPU"
    if not suits(found := capability()):
        return f"needs {wanted}; {mx.device_info()['device_name']} has {found[0]}.{found[1]}"
    return nvrtc.missing()


def multiprocessors() -> int:
    """How many streaming multiprocessors the GPU has. MLX does not report this, so the driver is asked."""
    devices = [mx.Device(mx.gpu, index) for index in range(mx.device_count(mx.gpu))]
    device = nvrtc.cuda_core().Device(devices.index(mx.default_device()))
    return int(device.properties.multiprocessor_count)
