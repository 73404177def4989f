"""Compiling CUDA source to machine code, for kernels that need more than `mx.fast.cuda_kernel` offers.

That function writes the kernel's signature itself, so it allows neither launch bounds nor scalar arguments.
Here the source has its own signature. Do not give a kernel `__cluster_dims__`: matmul/wgmma.cu says why.
"""

import hashlib
import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx

from qsabench.base.cache import find_intact, keep
from qsabench.kernels.probe import Defect

_STANDARD = "c++20"
_IMPORTING = threading.Lock()


class CompileError(RuntimeError):
    """NVRTC refused a program. The message carries its log."""


@dataclass(frozen=True)
class Program:
    """A whole translation unit, which includes no header, and the name of its one kernel."""

    name: str
    source: str

    @classmethod
    def of(cls, files: Sequence[Path], macros: Mapping[str, str | int]) -> "Program":
        """Join files under macro definitions. The last file declares `extern "C" ... KERNEL_NAME(...)`."""
        parts = [f"#define {name} {_literal(value)}" for name, value in macros.items()]
        parts += [f'#line 1 "{path.name}"\n{path.read_text(encoding="utf-8")}' for path in files]
        text = "\n".join(parts)
        # MLX keeps one loaded module for each name, so different sources must not share one.
        name = f"qsabench_{files[-1].stem}_{_digest(text)}"
        return cls(name, f"#define KERNEL_NAME {name}\n{text}")


def cuda_core() -> ModuleType:
    """The whole of `cuda.core`, from any thread.

    It replaces its own `__spec__` while it loads, after which Python lets other threads have it half made.
    """
    with _IMPORTING:
        return importlib.import_module("cuda.core")


def missing() -> str | None:
    """Why programs cannot be compiled here, if they cannot."""
    try:
        cuda_core()
        _version()
    except (ImportError, RuntimeError, OSError) as error:
        return Defect(f"NVRTC is not available ({error}); install qsabench[cuda]")
    return None


def launcher(program: Program, architecture: str, **launch: Any) -> Callable[..., list[mx.array]]:
    """`mx.fast.precompiled_cuda_kernel` with the compiled program and these arguments filled in."""
    code = cubin(program, architecture)
    return partial(mx.fast.precompiled_cuda_kernel, name=program.name, compiled_source=code, **launch)


@cache
def cubin(program: Program, architecture: str) -> bytes:
    """Machine code for an architecture such as "sm_90a", from the disk cache where it is there.

    Threads and processes may call this at once, and the compiler runs without the GIL.
    """
    name = f"cubins/{_digest(repr((program.source, architecture, _STANDARD, _version())))}.cubin"
    if path := find_intact(name):
        return path.read_bytes()
    code = _compile(program, architecture)
    keep(name, code)
    return code


def _compile(program: Program, architecture: str) -> bytes:
    core = cuda_core()
    options = core.ProgramOptions(name=program.name, arch=architecture, std=_STANDARD)
    try:
        return bytes(core.Program(program.source, "c++", options).compile("cubin").code)
    # cuda.core does not export its errors' types.
    except Exception as error:
        raise CompileError(f"{program.name} did not compile: {error}") from None


@cache
def _version() -> tuple[int, ...]:
    _status, *version = importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()
    return tuple(version)


def _literal(value: str | int) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
