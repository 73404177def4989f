"""What the CUDA kernels need to know about the GPU that MLX is using."""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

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
    return _multiprocessors_of(str(mx.device_info()["pci_bus_id"]))


@cache
def _multiprocessors_of(bus_id: str) -> int:
    driver = importlib.import_module("cuda.bindings.driver")
    _checked(driver.cuInit(0))
    (device,) = _checked(driver.cuDeviceGetByPCIBusId(bus_id.encode()))
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    (count,) = _checked(driver.cuDeviceGetAttribute(attribute, device))
    return int(count)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    """The bindings return a status first, and then the call's results."""
    if status := int(returned[0]):
        raise RuntimeError(f"the CUDA driver did not give the multiprocessor count (error {status})")
    return returned[1:]
