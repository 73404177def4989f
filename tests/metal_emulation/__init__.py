"""Runs MLX's Metal kernels on the CPU, as C++.

Threads that meet at barriers or simd operations are real threads. They take turns, each running as far as it
can, so that a missing barrier shows on every run. test_metal_faults.py plants faults to show that it catches:

- wrong indices and arithmetic, unwritten output, and uninitialised sums or threadgroup memory;
- accesses out of bounds or misaligned, and writes to an input;
- missing barriers, and threads that diverge at a barrier, simd or matrix operation;
- more than 32 KiB of threadgroup memory, or 1024 threads;
- pointers with no address space, `constant` ones passed as `device`, implicit conversion to `bfloat`,
  reserved words, lambdas, and Metal 4.1's `thread` qualifiers.

It cannot show the GPU's own rounding, fused multiply-adds and denormals; races between threadgroups, or a
barrier with the wrong `mem_flags`; register pressure, or a pipeline's own thread limit. Mixed-up `device`,
`threadgroup` and `thread` pointers are left to Clang, from the `ziglang` package or Linux's own, which parses
the source as C++ for OpenCL against address_spaces.h.

The model in model/ has threadgroup variables, integer atomics, simd shuffles and reductions, and a few maths
functions. Add what else you need there and to address_spaces.h. It refuses a simd operation that only some of
the running lanes make, although Metal allows that. `precompile(calls)` builds many instantiations at once.

From macOS 26.4 the AddressSanitizer of older compilers hangs at start-up. The emulated tests then skip,
and those on the GPU still run. `python -m tests.metal_emulation.sources DIR` writes the sources for Apple's
compiler.
"""

from tests.metal_emulation.emulator import emulate, exported, precompile
from tests.metal_emulation.errors import EmulationError
from tests.metal_emulation.marks import emulated_and_on_device, needs_apple_gpu

__all__ = ["EmulationError", "emulate", "emulated_and_on_device", "exported", "needs_apple_gpu", "precompile"]
