"""What a result records of the machine. Nothing in it names a host, a user or a particular card."""

import contextlib
import os
import platform
import re
import sys
from datetime import UTC, datetime
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import qsabench
from qsabench.base.privacy import HIDDEN, fingerprint
from qsabench.machine import conditions, nvidia
from qsabench.machine.backend import active_backend, device_info
from qsabench.result.schema import Environment

_PACKAGES = ("mlx-metal", "mlx-cuda-13", "mlx-cuda-12", "mlx-cpu", "numpy", "scipy", "cupti-python")
# These matter only to a benchmark that imports them.
_PEERS = ("torch", "triton", "helion", "jax", "jaxlib", "cupy", "mlx_lm", "diffusers")
_VARIABLE_PREFIXES = ("MLX_", "MTL_", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32")
_SWITCH = re.compile(r"-?[\d.]{0,12}|true|false|on|off|yes|no|auto", re.IGNORECASE)
_PRIVATE_OR_PASSING = ("uuid", "pci_bus_id", "free_memory")


def describe_environment(project: Path | None) -> Environment:
    """This machine and its packages, with the git commit of the measured code in `project`."""
    names = sorted(name for name in os.environ if name.startswith(_VARIABLE_PREFIXES))
    return Environment.model_validate(
        {
            "platform": platform.platform(),
            "machine": platform.machine(),
            active_backend(): _device(),
            "versions": _versions(),
            "precision_environment": {name: _public(os.environ[name]) for name in names},
            "git": _git(project) if project else None,
            "power": conditions.power_state() or None,
        }
    )


def _public(value: str) -> str:
    """A variable's value as recorded. A folder or an address changes no result, and differs among shards."""
    if _SWITCH.fullmatch(value):
        return value
    return HIDDEN if "/" in value or ":" in value else fingerprint(value)


def _device() -> dict[str, Any]:
    backend = active_backend()
    device: dict[str, Any] = {k: v for k, v in device_info().items() if k not in _PRIVATE_OR_PASSING}
    if backend == "cpu":
        device["cores"] = os.cpu_count()
    elif backend == "cuda":
        device["driver"] = nvidia.driver_version()
    else:
        # One chip name covers several core counts, and MLX does not report which.
        listing = conditions.command_output("ioreg", "-rc", "AGXAccelerator", "-d", "1")
        if cores := re.search(r'"gpu-core-count" = (\d+)', listing):
            device["gpu_cores"] = int(cores[1])
        # Wheels for older systems lack the newest chips' kernels, under the same version number.
        with contextlib.suppress(metadata.PackageNotFoundError):
            if tag := re.search(r"Tag: (\S+)", metadata.distribution("mlx-metal").read_text("WHEEL") or ""):
                device["wheel_tag"] = tag[1]
    return device


def _versions() -> dict[str, str]:
    versions = {
        "qsabench": qsabench.__version__,
        "python": platform.python_version(),
        "mlx": vars(import_module("mlx.core"))["__version__"],
    }
    # A peer's package may have another name than its module, as cupy-cuda13x has.
    for peer in _PEERS:
        if version := getattr(sys.modules.get(peer), "__version__", None):
            versions[peer] = str(version)
    for package in (*_PACKAGES, *(peer for peer in _PEERS if peer in sys.modules)):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _git(folder: Path) -> dict[str, Any] | None:
    if not (commit := conditions.command_output("git", "rev-parse", "HEAD", cwd=folder)):
        return None
    status = ("git", "--no-optional-locks", "status", "--porcelain", "--untracked-files=no")
    # These two put results in order where the repository is not at hand.
    seconds = conditions.command_output("git", "rev-list", "--timestamp", "-1", "HEAD", "--", cwd=folder)
    count = conditions.command_output("git", "rev-list", "--count", "HEAD", "--", cwd=folder)
    return {
        "commit": commit,
        "dirty": bool(conditions.command_output(*status, cwd=folder)),
        "committed": datetime.fromtimestamp(int(seconds.split()[0]), UTC).isoformat() if seconds else None,
        "ancestors": int(count) - 1 if count else None,
    }
