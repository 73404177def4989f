"""What the GPU kernels share: their limits, and their launch, with one block of threads for each row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels import int8, modulation
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.probe import KernelFunction
from qsabench.kernels.source import fixed_launch, float_bits

INPUT_NAMES, OUTPUT_NAMES = ["x", "weight", "scale", "shift", "picks"], ["y", "scales"]
DTYPES = (mx.bfloat16, mx.float16, mx.float32)

WARP = 32
MOST_THREADS = 512
VECTOR_BYTES = 16
# A thread rotates this many channels by itself, and stores their codes in one access.
INT8_VECTOR = 16
# A thread keeps its channels in registers from the first pass over them to the last.
USUAL_VECTORS, USUAL_INT8_VECTORS, MOST_VECTORS, MOST_INT8_VECTORS = 3, 2, 8, 4
# MLX passes a smaller input to Metal in the constant address space.
NARROWEST = 8
MOST_GRID = 2**31 - 1

RowKernel = Kernel[..., Callable[..., Any]]


@dataclass(frozen=True)
class RowKernels:
    """One back end's kernel, as each of the operators that it serves."""

    norm: RowKernel
    norm_int8: RowKernel
    quantize: RowKernel

    @classmethod
    def of(cls, backend: str, label: str, make: Callable[[], KernelFunction]) -> "RowKernels":
        def kernel(refuse: Callable[..., str | None], bind: Callable[..., Any], **fixed: bool) -> RowKernel:
            return Kernel(
                backend=backend,
                label=label,
                unsupported=partial(refuse, **fixed),
                bind=lambda *args, **options: bind(make(), *args, **options, **fixed),
            )

        return cls(
            norm=kernel(unsupported, bind_norm),
            norm_int8=kernel(unsupported, bind_norm, rounded=True),
            quantize=kernel(unsupported_rows, bind_quantize),
        )


def unsupported(
    x: mx.array,
    weight: mx.array,
    scale: mx.array,
    shift: mx.array,
    eps: float,
    index: mx.array | None = None,
    rounded: bool = False,
) -> str | None:
    """Why the kernels cannot normalise these arrays, and with `rounded` turn them to int8, if they cannot."""
    if not all(isinstance(y, mx.array) and y.dtype == x.dtype for y in (weight, scale, shift)):
        return "the kernel takes bfloat16, float16 or float32, the same for every array"
    if reason := unsupported_rows(x, int8.group_for(x.shape[-1]) if rounded else None):
        return reason
    is_alike = scale.shape == shift.shape or (index is None and scale.size == shift.size == x.shape[-1])
    if not is_alike or not all(modulation.is_by_row(y, index, x.shape) for y in (scale, shift)):
        return "the kernel takes a scale and a shift of one shape, with a value for each channel"
    return None


def unsupported_rows(x: mx.array, group: int | None) -> str | None:
    if x.dtype not in DTYPES:
        return "the kernel takes bfloat16, float16 or float32"
    if not x.size or not x.ndim:
        return "the input has no rows"
    width, (vector, threads) = x.shape[-1], _division(x, group)
    if not NARROWEST <= width <= vector * (MOST_INT8_VECTORS if group else MOST_VECTORS) * MOST_THREADS:
        return f"the kernel does not take a width of {width:,}"
    if x.size // width * threads > MOST_GRID:
        return "the input needs more threads than one launch can have"
    return None


def bind_norm(
    kernel: KernelFunction,
    x: mx.array,
    weight: mx.array,
    scale: mx.array,
    shift: mx.array,
    eps: float,
    index: mx.array | None = None,
    rounded: bool = False,
) -> Callable[..., Any]:
    """Fix a kernel's launch for inputs of these shapes and this dtype."""
    group = int8.group_for(x.shape[-1]) if rounded else None
    launch = _launch(kernel, x, group, eps, indexed=scale.size > x.shape[-1])

    def norm(
        x: mx.array, weight: mx.array, scale: mx.array, shift: mx.array, index: mx.array | None = None
    ) -> Any:
        scale, picks = modulation.as_table(scale, index, x.shape)
        # An input that this variant of the kernel does not read is filled with another.
        return launch(x, weight, scale, shift.reshape(scale.shape), weight if picks is None else picks)

    return norm


def bind_quantize(kernel: KernelFunction, x: mx.array, group: int) -> Callable[[mx.array], Any]:
    launch = _launch(kernel, x, group, eps=None, indexed=False)
    return lambda x: launch(*[x] * len(INPUT_NAMES))


def _launch(
    kernel: KernelFunction, x: mx.array, group: int | None, eps: float | None, indexed: bool
) -> Callable[..., Any]:
    """Without an `eps` there is no norm, and without a `group` no rounding."""
    shape, dtype, (vector, threads) = x.shape, x.dtype, _division(x, group)
    sizes = {"WIDTH": shape[-1], "VECTOR": vector, "THREADS": threads, "GROUP": group or 0}
    norm = {"NORM": eps is not None, "INDEXED": indexed, "EPS_BITS": float_bits(eps or 0.0)}
    stored = mx.int8 if group else dtype
    launch = fixed_launch(
        kernel,
        template=[("T", dtype), ("Stored", stored), *sizes.items(), *norm.items()],
        grid=(x.size // shape[-1] * threads, 1, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[shape, (*shape[:-1], 1)],
        output_dtypes=[stored, mx.float32],
    )

    def run(*arrays: mx.array) -> Any:
        y, scales = launch(*arrays)
        # A broadcast takes no memory and no launch.
        return (
            int8.Int8Activation(y, scales, group, mx.broadcast_to(mx.array(0, dtype), shape)) if group else y
        )

    return run


def _division(x: mx.array, group: int | None) -> tuple[int, int]:
    """The channels in a vector, and the threads for a row."""
    vector = INT8_VECTOR if group else math.gcd(VECTOR_BYTES // x.itemsize, x.shape[-1])
    warps = ceil_div(x.shape[-1], vector * (USUAL_INT8_VECTORS if group else USUAL_VECTORS) * WARP)
    return vector, min(WARP * warps, MOST_THREADS)
