"""Building C++ for this processor on first use, and handing it MLX's arrays."""

import copy
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import mlx.core as mx

from qsabench.base.cache import find_intact, keep
from qsabench.kernels.probe import Defect

_COMPILERS = ("g++", "clang++", "c++")
# A fused multiply-add would round otherwise than MLX's operations do, and only on some processors.
FLAGS = ("-std=c++20", "-O2", "-DNDEBUG", "-ffp-contract=off", "-fno-math-errno")
_MLX = Path(mx.__file__).parent
_MLX_VERSION = vars(mx)["__version__"]
# An `mlx::core::array` is one shared pointer.
_ARRAY_BYTES = 2 * ctypes.sizeof(ctypes.c_void_p)


class BuildError(RuntimeError):
    """The compiler failed, or its library cannot be loaded."""


def unavailable() -> str | None:
    """Why C++ cannot be built against MLX here, if it cannot."""
    if not _compiler():
        return "there is no C++ compiler. Install g++ or clang++, or name one in CXX"
    if not (_MLX / "include" / "mlx" / "primitives.h").exists():
        return "this build of MLX has no C++ headers"
    if array_offset() is None:
        return Defect("this version of MLX lays out its Python arrays in a way that is not known")
    return None


def load(source: Path, *flags: str) -> ctypes.PyDLL:
    """The library built from `source`, which may include the headers beside it. Calls keep the GIL."""
    loaded = _load(_compiler(), source, flags)
    if isinstance(loaded, str):
        raise BuildError(loaded)
    return loaded


def for_this_processor() -> tuple[str, ...]:
    """Flags for this processor's widest vectors. Every arm64 processor has NEON, which needs none."""
    return ("-march=native",) if platform.machine() == "x86_64" else ()


def with_mlx() -> tuple[str, ...]:
    """Flags to build against the MLX that is loaded."""
    libraries = _MLX / "lib"
    return (f"-I{_MLX / 'include'}", f"-L{libraries}", "-lmlx", f"-Wl,-rpath,{libraries}")


@cache
def array_offset() -> int | None:
    """Where the C++ array lies within a handle that `copy.copy` made, or None if it is not found there.

    MLX has no C interface to its Python arrays, and nanobind's needs the very version that built MLX.
    nanobind stores this offset after the object's header. It is trusted only if two handles of one array
    hold the same pointers there, and a handle of another array holds others.
    """
    one, other = mx.zeros(1), mx.zeros(1)
    handles = [copy.copy(x) for x in (one, one, other)]
    offsets = {ctypes.c_int32.from_address(id(x) + object.__basicsize__).value for x in handles}
    offset = offsets.pop()
    if offsets or not object.__basicsize__ < offset <= mx.array.__basicsize__ - _ARRAY_BYTES:
        return None
    first, second, third = (tuple((ctypes.c_void_p * 2).from_address(id(x) + offset)) for x in handles)
    return offset if first == second and all(first) and not set(first) & set(third) else None


def _compiler() -> tuple[str, ...]:
    named = shlex.split(os.environ.get("CXX", ""))
    commands = [named] if named else [[name] for name in _COMPILERS]
    return next((tuple(command) for command in commands if shutil.which(command[0])), ())


@cache
def _load(compiler: tuple[str, ...], source: Path, flags: tuple[str, ...]) -> ctypes.PyDLL | str:
    """The loaded library, or else the failure's text, so that `cache` remembers that too."""
    command = (*compiler, *FLAGS, "-shared", "-fPIC", str(source), *flags)
    try:
        texts = [path.read_bytes() for path in (source, *sorted(source.parent.glob("*.h")))]
        key = repr((texts, FLAGS, flags, _target(compiler), _MLX_VERSION))
        name = f"native/{source.stem}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"
        # Loading a damaged library would kill the process.
        if (path := find_intact(name)) and (library := _loaded(path)):
            return library
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, f"{source.stem}.so")
            _run(*command, "-o", str(built))
            kept = keep(name, built.read_bytes())
            return (kept and _loaded(kept)) or ctypes.PyDLL(str(built))
    except (BuildError, OSError) as error:
        return str(error)


def _loaded(path: Path) -> ctypes.PyDLL | None:
    """The library at `path`, or None on a disk that forbids running code."""
    with suppress(OSError):
        return ctypes.PyDLL(str(path))
    return None


@cache
def _target(compiler: tuple[str, ...]) -> str:
    """The compiler's version and this processor's features. Machines may share a home folder."""
    return _run(*compiler, *for_this_processor(), "-dM", "-E", "-x", "c++", os.devnull)


def _run(*command: str) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise BuildError(done.stderr.strip() or f"{command[0]} exited with status {done.returncode}")
    return done.stdout
