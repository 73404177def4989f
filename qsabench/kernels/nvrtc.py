"""Compiling CUDA source to machine code, for kernels that need more than `mx.fast.cuda_kernel` offers.

That function writes the kernel's signature itself, so it allows neither launch bounds nor scalar arguments.
Here the source has its own signature. Do not give a kernel `__cluster_dims__`: matmul/wgmma.cu says why.
"""

import hashlib
import importlib
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.kernels.probe import Defect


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


def missing() -> str | None:
    """Why programs cannot be compiled here, if they cannot."""
    try:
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
    options = (f"--gpu-architecture={architecture}", "--std=c++20")
    path = _cache_folder() / f"{_digest(repr((program.source, options, _version())))}.cubin"
    with suppress(OSError):
        return path.read_bytes()
    code = _compile(program, options)
    # A cache that cannot be written costs only time.
    with suppress(OSError):
        _write_atomically(path, code)
    return code


def _compile(program: Program, options: Sequence[str]) -> bytes:
    nvrtc = _bindings()
    (handle,) = _checked(nvrtc.nvrtcCreateProgram(program.source.encode(), program.name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), [option.encode() for option in options])
        if status:
            log = _fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, handle)
            message = log.rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"{program.name} did not compile ({status.name}):\n{message}")
        return _fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, handle)
    finally:
        nvrtc.nvrtcDestroyProgram(handle)


def _fetch(get_size: Any, get: Any, handle: Any) -> bytes:
    (size,) = _checked(get_size(handle))
    buffer = bytearray(size)
    _checked(get(handle, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]


def _bindings() -> Any:
    return importlib.import_module("cuda.bindings.nvrtc")


@cache
def _version() -> tuple[int, ...]:
    return _checked(_bindings().nvrtcVersion())


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "qsabench", "cubins")


def _write_atomically(path: Path, content: bytes) -> None:
    """Another process may be reading the cache, and must see the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)


def _literal(value: str | int) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
