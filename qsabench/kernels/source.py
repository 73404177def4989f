"""Reading a kernel's source file, and building it into a launch."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

BODY_MARKER = "// ---- kernel body ----\n"


@dataclass(frozen=True)
class KernelSource:
    """A kernel's text above its signature, and its body. MLX writes the signature itself."""

    header: str
    body: str


def read_source(path: Path) -> KernelSource:
    """Split a .cu or .metal file at its marker line."""
    header, marker, body = path.read_text(encoding="utf-8").partition(BODY_MARKER)
    if not marker:
        raise ValueError(f"{path.name} lacks the line {BODY_MARKER.strip()!r}")
    return KernelSource(header, body)


def kernel_from(
    path: Path, inputs: Sequence[str], outputs: Sequence[str], **options: Any
) -> Callable[..., Any]:
    """MLX's custom kernel for a .cu or .metal file, named after it."""
    make = mx.fast.cuda_kernel if path.suffix == ".cu" else mx.fast.metal_kernel
    name, source = f"qsabench_{path.stem}", read_source(path)
    return cast(
        Callable[..., Any], make(name, list(inputs), list(outputs), source.body, source.header, **options)
    )


def fixed_launch(kernel: Callable[..., Any], **arguments: Any) -> Callable[..., list[mx.array]]:
    """A kernel as a function of its inputs alone.

    MLX writes a kernel's whole text again in every call, unless `mx.compile` has recorded that call.
    """
    return mx.compile(lambda *inputs: kernel(inputs=inputs, **arguments))


def float_bits(value: float) -> int:
    """A float32's bits as an integer, since MLX's template values cannot be floats."""
    return int(struct.unpack("i", struct.pack("f", value))[0])
