"""Compiling translated kernels under the sanitizers, and running them."""

import atexit
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

from tests.metal_emulation.errors import EmulationError
from tests.metal_emulation.translate import buffer_names, translate

_MODEL = Path(__file__).with_name("model")
_FLAGS = [
    "-std=c++20",
    "-pthread",
    "-fsanitize=address,alignment,bounds,shift,signed-integer-overflow,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    *(f"-Werror={warning}" for warning in ("narrowing", "return-type", "vla")),
]
# Wide red zones catch an access that is a whole row out. Without symbols, a report comes at once.
_SANITIZER_OPTIONS = "redzone=2048:detect_leaks=0:detect_stack_use_after_return=0:symbolize=0"
_TIMEOUT_S = 300
# From macOS 26.4, the AddressSanitizer of older compilers deadlocks before `main`.
_START_UP_S = 15

# Each source's program, and its place among that program's entries.
_built = {}


@cache
def compiler_missing():
    """Why kernels cannot be emulated on this machine, if they cannot."""
    if not shutil.which(_compiler()):
        return f"emulating Metal needs a C++ compiler, and {_compiler()} was not found"
    try:
        _run([_compile("int main() {}", "-O0")], _START_UP_S)
    except subprocess.TimeoutExpired:
        return (
            "emulating Metal needs AddressSanitizer, which hangs at start-up here; set CXX to a newer clang"
        )
    except EmulationError as error:
        return f"emulating Metal needs C++20 and AddressSanitizer: {str(error).strip()[-200:]}"
    return None


def build(sources):
    """Compile the sources that are new, as one program for each header."""
    batches = {}
    for source in dict.fromkeys(sources):
        if source not in _built:
            batches.setdefault(source.header, []).append(source)
    texts = [translate(batch) for batch in batches.values()]
    runtime = _runtime()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = pool.map(lambda text: _compile(text, "-O0", runtime), texts)
        for batch, program in zip(batches.values(), programs, strict=True):
            _built.update({source: (program, index) for index, source in enumerate(batch)})


def execute(launch):
    """Run a launch and return its outputs. What it does not write has every bit set: NaN, in a float."""
    build([launch.source])
    program, entry = _built[launch.source]
    given = _input_buffers(launch)
    blanks = [_blank(shape, dtype, launch.init_value) for shape, dtype in launch.outputs]
    with tempfile.TemporaryDirectory(dir=_folder()) as folder:
        paths = [Path(folder, str(index)) for index in range(len(given) + len(blanks))]
        for path, data in zip(paths, given + blanks, strict=True):
            path.write_bytes(data)
        _run([program, entry, *launch.grid, *launch.threadgroup, *paths])
        after = [path.read_bytes() for path in paths]
    if after[: len(given)] != given:
        raise EmulationError("error: the kernel wrote to an input")
    return [
        mx.array(np.frombuffer(data, np.uint8)).view(dtype).reshape(shape)
        for data, (shape, dtype) in zip(after[len(given) :], launch.outputs, strict=True)
    ]


def _input_buffers(launch):
    known = {}
    for name, x in zip(launch.input_names, launch.inputs, strict=True):
        strides = [np.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        known[name] = _bytes(x)
        if launch.strided and x.ndim:
            strides, known[name] = _as_it_lies(x)
        known[f"{name}_shape"] = np.array(x.shape, np.int32).tobytes()
        known[f"{name}_strides"] = np.array(strides, np.int64).tobytes()
        known[f"{name}_ndim"] = np.int32(x.ndim).tobytes()
    return [known[name] for name in buffer_names(launch.source)[: -len(launch.outputs)]]


def _as_it_lies(x):
    """A view's strides, and the memory from its first element to its last, gaps included."""
    view = np.array(x.view(mx.uint16) if x.dtype == mx.bfloat16 else x, copy=False)
    strides = [stride // view.itemsize for stride in view.strides]
    assert min(strides) >= 0, "the emulation passes no reversed views"
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    return strides, np.lib.stride_tricks.as_strided(view, (span,), (view.itemsize,)).tobytes()


def _blank(shape, dtype, init_value):
    if init_value is None:
        return b"\xff" * (int(np.prod(shape)) * dtype.size)
    return _bytes(mx.full(shape, init_value).astype(dtype))


def _bytes(x):
    return np.array(mx.contiguous(x.reshape(-1)).view(mx.uint8)).tobytes()


def _compiler():
    return os.environ.get("CXX", "c++")


@cache
def _folder():
    folder = tempfile.mkdtemp(prefix="metal-emulation-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@cache
def _runtime():
    return _compile((_MODEL / "runtime.cpp").read_text(encoding="utf-8"), "-O2", "-c")


def _compile(text, *options):
    folder = Path(tempfile.mkdtemp(dir=_folder()))
    source, output = folder / "kernels.cpp", folder / ("kernels.o" if "-c" in options else "kernels")
    source.write_text(text, encoding="utf-8")
    _run([_compiler(), *_FLAGS, "-I", _MODEL, source, *options, "-o", output])
    return output


def _run(command, timeout=_TIMEOUT_S):
    environment = os.environ | {"ASAN_OPTIONS": _SANITIZER_OPTIONS, "LC_ALL": "C"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, timeout=timeout
    )
    if done.returncode:
        raise EmulationError(done.stderr[:6000] or f"error: exit status {done.returncode}")
