"""What the GPU kernels share: their limits, and their launch, with one block of threads for each row."""

import math
from collections.abc import Callable

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.probe import KernelFunction
from qsabench.kernels.source import fixed_launch, float_bits

INPUT_NAMES = ["x", "weight", "scale", "shift"]
DTYPES = (mx.bfloat16, mx.float16, mx.float32)

WARP = 32
MOST_THREADS = 512
VECTOR_BYTES = 16
# A thread keeps its vectors in registers between the sum and the scaling.
USUAL_VECTORS, MOST_VECTORS = 3, 8
# MLX passes a smaller input to Metal in the constant address space.
NARROWEST = 8
MOST_GRID = 2**31 - 1

Norm = Callable[[mx.array, mx.array, mx.array, mx.array], mx.array]
NormKernel = Kernel[[mx.array, mx.array, mx.array, mx.array, float], Norm]


def unsupported(x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, eps: float) -> str | None:
    """Why the kernels cannot take these arrays, if they cannot."""
    if x.dtype not in DTYPES or any(y.dtype != x.dtype for y in (weight, scale, shift)):
        return "the kernel takes bfloat16, float16 or float32, the same for every array"
    if not x.size or not x.ndim:
        return "the input has no rows"
    width = x.shape[-1]
    if any(y.size != width or y.shape[-1:] != (width,) or y.ndim > x.ndim for y in (weight, scale, shift)):
        return "the kernel takes one weight, scale and shift for each channel"
    vector, threads = _division(x)
    if not NARROWEST <= width <= vector * MOST_VECTORS * MOST_THREADS:
        return f"the kernel does not take a width of {width:,}"
    if x.size // width * threads > MOST_GRID:
        return "the input needs more threads than one launch can have"
    return None


def bind(kernel: KernelFunction, x: mx.array, eps: float) -> Norm:
    """Fix a kernel's launch for inputs of this shape and dtype."""
    width, (vector, threads) = x.shape[-1], _division(x)
    sizes = {"WIDTH": width, "VECTOR": vector, "THREADS": threads, "EPS_BITS": float_bits(eps)}
    launch = fixed_launch(
        kernel,
        template=[("T", x.dtype), *sizes.items()],
        grid=(x.size // width * threads, 1, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[x.shape],
        output_dtypes=[x.dtype],
    )
    return lambda *arrays: launch(*arrays)[0]


def _division(x: mx.array) -> tuple[int, int]:
    """The channels in a vector, and the threads for a row."""
    vector = math.gcd(VECTOR_BYTES // x.itemsize, x.shape[-1])
    warps = -(-x.shape[-1] // (vector * USUAL_VECTORS * WARP))
    return vector, min(WARP * warps, MOST_THREADS)
