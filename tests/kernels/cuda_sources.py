"""The CUDA source that the launchers produce, captured and compiled on a machine without a GPU."""

import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from qsabench.kernels import dispatch, nvrtc

CUDA_TYPES = {
    mx.bfloat16: "__nv_bfloat16",
    mx.float16: "__half",
    mx.float32: "float",
    mx.bool_: "bool",
    mx.uint8: "uint8_t",
    mx.uint16: "uint16_t",
    mx.uint32: "uint32_t",
    mx.int8: "int8_t",
    mx.int32: "int32_t",
    mx.int64: "int64_t",
}

# Stands in for the headers that MLX puts first, which only its CUDA build has.
PREAMBLE = """\
#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
template <typename T>
struct Dimensions {
  T at[10];
  __device__ T operator[](int i) const { return at[i]; }
};
using Shape = Dimensions<int32_t>;
using Strides = Dimensions<int64_t>;
"""


def sources_of(launch: Callable[[], object]) -> list[str]:
    """The source of each kernel that `launch` calls, through `mx.fast.cuda_kernel` or `nvrtc.launcher`."""
    sources: list[str] = []

    def cuda_kernel(
        name: str, input_names: list[str], output_names: list[str], source: str, header: str = "", **_: Any
    ) -> Callable[..., list[mx.array]]:
        def call(**arguments: Any) -> list[mx.array]:
            signature = _signature(name, input_names, output_names, source, arguments)
            constants = "".join(_constant(*entry) for entry in arguments.get("template") or ())
            sources.append(f"{PREAMBLE}{header}{signature} {{\n{constants}{source}}}\n")
            return _outputs(arguments)

        return call

    def precompiled_cuda_kernel(**arguments: Any) -> list[mx.array]:
        sources.append(arguments["compiled_source"].decode())
        return _outputs(arguments)

    with (
        mock.patch.object(mx.fast, "cuda_kernel", cuda_kernel),
        mock.patch.object(mx.fast, "precompiled_cuda_kernel", precompiled_cuda_kernel),
        mock.patch.object(nvrtc, "cubin", lambda program, architecture: program.source.encode()),
        # Past the remembered choices, which must neither supply a real kernel nor keep the stand-in.
        mock.patch.object(dispatch, "_bound", dispatch._bound.__wrapped__),
    ):
        launch()
    return sources


def complaints(source: str, folder: Path) -> str:
    """What nvcc objects to for sm_90a: errors, warnings, spilled registers and serialised wgmma."""
    path = folder / "kernel.cu"
    path.write_text(source, encoding="utf-8")
    command = ["nvcc", "-std=c++20", "-cubin", "-gencode=arch=compute_90a,code=sm_90a"]
    # Constants that one specialisation does not use (177) are no fault.
    command += ["-diag-suppress=177", "-Xptxas=--warn-on-spills", path.name]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    return done.stdout + done.stderr + (f"nvcc exited with {done.returncode}" if done.returncode else "")


def _signature(
    name: str, input_names: Sequence[str], output_names: Sequence[str], body: str, arguments: dict[str, Any]
) -> str:
    """MLX adds an input's shape, strides or rank when the body names them."""
    parameters = []
    for input_name, array in zip(input_names, arguments["inputs"], strict=True):
        parameters.append(f"const {CUDA_TYPES[array.dtype]}* {input_name}")
        for suffix, kind in (("shape", "Shape"), ("strides", "Strides"), ("ndim", "int")):
            if array.ndim and f"{input_name}_{suffix}" in body:
                parameters.append(f"const __grid_constant__ {kind} {input_name}_{suffix}")
    for output_name, dtype in zip(output_names, arguments["output_dtypes"], strict=True):
        parameters.append(f"{CUDA_TYPES[dtype]}* {output_name}")
    return f"__global__ void {name}({', '.join(parameters)})"


def _constant(name: str, value: bool | int | mx.Dtype) -> str:
    if isinstance(value, mx.Dtype):
        return f"using {name} = {CUDA_TYPES[value]};\n"
    return f"constexpr {type(value).__name__} {name} = {str(value).lower()};\n"


def _outputs(arguments: dict[str, Any]) -> list[mx.array]:
    return list(map(mx.zeros, arguments["output_shapes"], arguments["output_dtypes"]))
