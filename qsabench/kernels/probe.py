"""Compiling a kernel and comparing it on a small input, before it is trusted with a large one."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

KernelFunction = Callable[..., Any]

# These name no size or error of a particular kernel, so that a report can group failures by their text.
WRONG_LAYOUT = "on a small input the kernel's output has the wrong shape or dtype"
UNWRITTEN = "on a small input the kernel left output unwritten or NaN"
WRONG_VALUES = "on a small input the kernel's output differs from MLX's"

# The worst error allowed, over the largest expected magnitude: four rounding steps of the 16-bit types,
# and room for another order of summation in float32. Other types must be equal.
_LIMITS = {mx.bfloat16: 2.0**-5, mx.float16: 2.0**-8, mx.float32: 1e-5}
_ERRORS_SHOWN = 3


class Defect(str):
    """A reason from `unsupported` that lies with the installation: the kernel is meant to run here."""


def check(run: Callable[[], Sequence[mx.array]], expected: Sequence[mx.array]) -> str | None:
    """Why `run()` does not give `expected`, or None if it does. Its kernels should be `prefilled`.

    `expected` is evaluated last, so that the kernel cannot inherit a freed buffer that holds the answer.
    """
    try:
        outputs = run()
        # MLX compiles a kernel when its output is first evaluated.
        mx.eval(*outputs)
    except (RuntimeError, ValueError) as error:
        return f"the kernel could not be built or launched: {summarise(str(error))}"
    if [(y.shape, y.dtype) for y in outputs] != [(y.shape, y.dtype) for y in expected]:
        return WRONG_LAYOUT
    return next(filter(None, map(_difference, outputs, expected)), None)


def prefilled(kernel: KernelFunction, value: float = math.nan) -> KernelFunction:
    """The kernel with its outputs filled first. For integer outputs, pass a value that it never writes.

    MLX recycles buffers, so a part that the kernel skips could otherwise hold an earlier, correct result.
    """
    return partial(kernel, init_value=value)


def noise(shape: Sequence[int], dtype: mx.Dtype, seed: int) -> mx.array:
    """Normal values that leave alone the global generators, from which benchmarks draw their inputs."""
    return mx.array(np.random.default_rng(seed).standard_normal(tuple(shape), np.float32)).astype(dtype)


def summarise(message: str) -> str:
    """A compiler's first errors, on one line.

    Positions, kernel names and template arguments are removed, since they differ between configurations
    that fail for the same cause.
    """
    errors = re.findall(r"\berror: (.+)", message) or [message]
    return "; ".join(list(dict.fromkeys(map(_without_specifics, errors)))[:_ERRORS_SHOWN])


def _without_specifics(error: str) -> str:
    error = re.sub(r"custom_kernel_\w+", "kernel", error)
    error = re.sub(r" due to requirement '.*'(?=:? \S)", "", error)
    error = re.sub(r" \(\d+\)", "", error)
    replaced = 1
    while replaced:
        error, replaced = re.subn(r"(?<=\w)<[^<>]*>", "", error)
    return " ".join(error.split())


def _difference(output: mx.array, expected: mx.array) -> str | None:
    if expected.dtype not in _LIMITS:
        return None if mx.array_equal(output, expected).item() else WRONG_VALUES
    got, wanted = (np.array(y.astype(mx.float32)) for y in (output, expected))
    if np.any(np.isnan(got) & ~np.isnan(wanted)):
        return UNWRITTEN
    limit = _LIMITS[expected.dtype] * np.abs(wanted[np.isfinite(wanted)]).max(initial=0.0)
    return None if np.allclose(got, wanted, rtol=0.0, atol=limit, equal_nan=True) else WRONG_VALUES
