"""How much of the GPU's memory a benchmark may plan to use."""

import os

from qsabench.machine.backend import device_info

# The rest is for the harness's copies of inputs and outputs, and for other programs.
_SHARE = 0.8


def usable_memory() -> float | None:
    """The bytes that a benchmark may plan for, or None if the device does not say, as a CPU does not.

    A Mac starts to swap beyond its recommended working set, which is about two thirds of its memory. Free
    memory is not used here: it changes from run to run, and so would the work.
    """
    total = _gpu_memory()
    return _SHARE * total if total else None


def total_memory() -> float:
    """All that the device can hold, in bytes. On a CPU, the machine's memory."""
    return _gpu_memory() or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def shortage(needed: float) -> str | None:
    """Why work that holds this many bytes should not be run, if it should not."""
    usable = usable_memory()
    if usable is None or needed <= usable:
        return None
    return f"It needs about {needed / 1e9:.1f} GB, and this GPU has {usable / 1e9:.1f} GB to spare."


def _gpu_memory() -> float | None:
    info = device_info()
    return info.get("max_recommended_working_set_size") or info.get("total_memory")
