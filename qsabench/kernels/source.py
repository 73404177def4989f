"""Reading a kernel's source file, and giving it constants."""

import struct
from dataclasses import dataclass
from pathlib import Path

BODY_MARKER = "// ---- kernel body ----\n"


@dataclass(frozen=True)
class KernelSource:
    """MLX writes a kernel's signature itself, and takes the text above it and the body as two strings."""

    header: str
    body: str


def read_source(path: Path) -> KernelSource:
    """Split a .cu or .metal file at its marker line."""
    header, marker, body = path.read_text(encoding="utf-8").partition(BODY_MARKER)
    if not marker:
        raise ValueError(f"{path.name} lacks the line {BODY_MARKER.strip()!r}")
    return KernelSource(header, body)


def float_bits(value: float) -> int:
    """A float32's bits as an integer, since MLX's template values cannot be floats."""
    return int(struct.unpack("i", struct.pack("f", value))[0])
