"""Launching one of QSA's .metal files."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.kernels.probe import KernelFunction
from qsabench.kernels.qsa.plain import Position
from qsabench.kernels.source import read_source

SIMDGROUP = 32

Output = tuple[tuple[int, ...], mx.Dtype]


def launcher(
    name: str,
    inputs: tuple[str, ...],
    outputs: Mapping[str, Output],
    constants: Mapping[str, mx.Dtype | int],
    groups: tuple[int, int, int],
    threads: int,
    *,
    fill_outputs: bool,
    strided: bool = False,
) -> Callable[..., list[mx.array]]:
    """A function of the `inputs` that runs `name`.metal on `groups` threadgroups of `threads` threads.

    Each new set of `constants` is compiled anew. Numbers among the `inputs` can change without compiling.
    `fill_outputs` fills the outputs beforehand, so that a probe sees what the kernel leaves unwritten.
    A `strided` kernel follows its inputs' strides. For any other, MLX first copies an input that is strided.
    """
    shapes, dtypes = zip(*outputs.values(), strict=True)
    output_names = tuple(outputs)
    filling = math.nan if all(mx.issubdtype(dtype, mx.floating) for dtype in dtypes) else -1
    options = {
        "template": list(constants.items()),
        "grid": (groups[0] * threads, groups[1], groups[2]),
        "threadgroup": (threads, 1, 1),
        "output_shapes": shapes,
        "output_dtypes": dtypes,
        "init_value": filling if fill_outputs else None,
    }

    def launch(*values: mx.array | int | float) -> list[mx.array]:
        kernel = _kernel(mx.fast.metal_kernel, name, inputs, output_names, strided)
        results: list[mx.array] = kernel(inputs=list(values), **options)
        return results

    return launch


def scalar(pos: Position) -> mx.array:
    """A position as the kernels take it."""
    return pos.astype(mx.int32).reshape(()) if isinstance(pos, mx.array) else mx.array(int(pos), mx.int32)


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


@cache
def _kernel(
    make: Callable[..., Any], name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], strided: bool
) -> KernelFunction:
    """A kernel, kept because making it is slow. `make` is in the key because the emulation replaces it."""
    source = read_source(Path(__file__).with_name(f"{name}.metal"))
    common = Path(__file__).with_name("common.metal").read_text(encoding="utf-8")
    kernel: KernelFunction = make(
        f"qsabench_qsa_{name}",
        list(inputs),
        list(outputs),
        source.body,
        common + source.header,
        ensure_row_contiguous=not strided,
    )
    return kernel
