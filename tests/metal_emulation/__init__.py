"""Runs MLX's Metal kernels on the CPU, as C++. docs/kernels/metal.md says what that shows."""

from tests.metal_emulation.emulator import emulate, exported, precompile
from tests.metal_emulation.errors import EmulationError
from tests.metal_emulation.marks import emulated_and_on_device, needs_apple_gpu

__all__ = ["EmulationError", "emulate", "emulated_and_on_device", "exported", "needs_apple_gpu", "precompile"]
