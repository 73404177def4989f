"""Fetching the QSA kernels of vLLM, SGLang and FlashInfer, and loading them without the rest of each.

    python benchmarks/_qsa_peers_sources.py FOLDER

The files are taken unchanged from their wheels. Do not commit the folder.
"""

import importlib.util
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import ModuleType
from typing import Any

VERSIONS = {"vllm": "0.35.0", "sglang": "1.0.1", "flashinfer-python": "0.7.8"}
VLLM_ATTENTION = "vllm/models/qwen4_exp/nvidia/ops/qsa.py"
VLLM_INDEXER = "vllm/models/qwen4_exp/nvidia/ops/qsa_indexer.py"
SGLANG_ATTENTION = "sglang/srt/layers/attention/qsa/sparse_attn.py"
FLASHINFER_ATTENTION = "flashinfer/sparse.py"
FLASHINFER_LIBRARY = "flashinfer_qsa.so"
TOP_K_CUBIN = "fast_topk.cubin"

_TOP_K_HEADER = "sglang/kernels/jit/csrc/elementwise/fast_topk.cuh"
_TOP_K_NAMESPACE = "namespace fast_topk_detail"
# The header's launcher needs the whole engine, so only the namespace with the device code is compiled.
_TOP_K_UNIT = """\
#include <cstdint>
#include <cuda_fp16.h>
#define SGL_DEVICE __device__ __forceinline__
namespace device {{
template <bool> SGL_DEVICE void PDLWaitPrimary() {{}}
template <bool> SGL_DEVICE void PDLTriggerSecondary() {{}}
}}
{device_code}
auto* instance = &fast_topk_detail::fast_topk_kernel<512, false>;
"""


def fetch(folder: Path) -> None:
    """Fill the folder, unless it has everything."""
    modules = (VLLM_ATTENTION, VLLM_INDEXER, SGLANG_ATTENTION, FLASHINFER_ATTENTION)
    if all((folder / name).exists() for name in (*modules, TOP_K_CUBIN, FLASHINFER_LIBRARY)):
        return
    with tempfile.TemporaryDirectory() as scratch:
        wanted = [f"{name}=={version}" for name, version in VERSIONS.items()]
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, "--dest", scratch, *wanted], check=True)
        for name in (*modules, _TOP_K_HEADER):
            with _wheel(Path(scratch), name.partition("/")[0]) as wheel:
                wheel.extract(name, folder)
        header = (folder / _TOP_K_HEADER).read_text(encoding="utf-8")
        device_code = header[header.index(_TOP_K_NAMESPACE) : header.rindex(f"// {_TOP_K_NAMESPACE}")]
        unit = Path(scratch, "top_k.cu")
        unit.write_text(_TOP_K_UNIT.format(device_code=device_code), encoding="utf-8")
        compiler = ["nvcc", "-std=c++20", "-O3", "-cubin", "-arch=sm_90"]
        subprocess.run([*compiler, "-o", folder / TOP_K_CUBIN, unit], check=True)
        _build_flashinfer(Path(scratch), folder / FLASHINFER_LIBRARY)


def _wheel(scratch: Path, package: str) -> zipfile.ZipFile:
    return zipfile.ZipFile(next(scratch.glob(f"{package}*.whl")))


def _build_flashinfer(scratch: Path, library: Path) -> None:
    """Its kernel with its own binding, which FlashInfer would compile at the first call."""
    with _wheel(scratch, "flashinfer") as wheel:
        wanted = ("flashinfer/data/include/", "flashinfer/data/csrc/")
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(wanted)])
    data, found = scratch / "flashinfer/data", importlib.import_module("tvm_ffi.libinfo")
    includes = (data / "include", data / "csrc", found.find_include_path(), found.find_dlpack_include_path())
    compiler = ["nvcc", "-std=c++17", "-O3", "-use_fast_math", "-DNDEBUG", "--expt-relaxed-constexpr"]
    compiler += ["-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC"]
    compiler += [f"-I{path}" for path in includes]
    subprocess.run([*compiler, "-o", library, *data.glob("csrc/qsa_sparse_paged*.cu")], check=True)


def load(folder: Path, name: str, stand_ins: dict[str, dict[str, Any]]) -> Any:
    """The module in this file. `stand_ins` has the contents of the engine's modules that it imports."""
    for dotted, contents in stand_ins.items():
        vars(_package(dotted)).update(contents)
    spec = importlib.util.spec_from_file_location(name.removesuffix(".py").replace("/", "."), folder / name)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _package(dotted: str) -> ModuleType:
    module = sys.modules.setdefault(dotted, ModuleType(dotted))
    parent, _, name = dotted.rpartition(".")
    if parent:
        setattr(_package(parent), name, module)
    return module


if __name__ == "__main__":
    fetch(Path(sys.argv[1]))
