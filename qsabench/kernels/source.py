"""Reading a kernel's source file."""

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
