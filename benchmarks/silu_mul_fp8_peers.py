"""Our `silu_mul_fp8` kernel against Helion with a table's configs, and against `torch.compile`.

    MLX_USE_CUDA_GRAPHS=0 qsabench run benchmarks/silu_mul_fp8_peers.py --set table=PATH --clock device

It needs an NVIDIA GPU, torch and helion==1.4.0. `table` is vLLM 0.17's
`vllm/kernels/helion/configs/silu_mul_fp8.json`, or a later one. The peer is the control, so a speedup
above 1 is ours. Both sides read one input buffer. docs/kernels/silu-mul-fp8.md says how they differ.

The variable makes MLX launch on a stream, as the peers do. By default it puts even one kernel in a CUDA
graph, where it takes longer by a fraction of a microsecond. That is much for kernels as short as these.
"""

import copy
import gc
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.kernels.silu_mul_fp8 import kernel, plain

# Every width of vLLM's table, and every tenth of its 51 token counts from the first to the last.
WIDTHS = (2048, 2880, 4096, 8192, 11008, 14336)
TOKENS = (1, 64, 144, 224, 352, 512)
SCALE = 0.5
PEERS = Path(__file__).with_name("_silu_mul_fp8_torch.py")
MOST_COMPILERS = 16
UNLIKE_LAUNCHES = (
    "Only our kernel was launched in a CUDA graph, which adds to its time. Set MLX_USE_CUDA_GRAPHS=0 to "
    "launch both sides alike."
)


@qsabench.benchmark(intermediate=WIDTHS, numtokens=TOKENS)
def helion(intermediate: int, numtokens: int, backend: str, table: str = "") -> qsabench.Case:
    def peer(peers: ModuleType) -> tuple[Callable[..., Any], str]:
        label = f"Helion {importlib.metadata.version('helion')}, dynamic token count, the table's config"
        return peers.helion_with(table, intermediate, numtokens), label

    return _case(peer, intermediate, numtokens, backend, table)


@qsabench.benchmark(intermediate=WIDTHS, numtokens=TOKENS)
def torch_compile(intermediate: int, numtokens: int, backend: str, table: str = "") -> qsabench.Case:
    def peer(peers: ModuleType) -> tuple[Callable[..., Any], str]:
        return peers.compiled(), f"torch.compile {peers.torch.__version__}, static shapes"

    return _case(peer, intermediate, numtokens, backend, table)


def _case(
    peer: Callable[[ModuleType], tuple[Callable[..., Any], str]],
    width: int,
    tokens: int,
    backend: str,
    table: str,
) -> qsabench.Case:
    def control(x: mx.array, scale: mx.array) -> qsabench.Candidate:
        _check_machine(backend, table)
        peers = _warmed_peers(table)
        run, label = peer(peers)
        torch = peers.torch
        shared = torch.as_tensor(_Buffer(x), device="cuda").view(torch.bfloat16).detach()
        torch_scale = torch.tensor(scale.tolist(), device="cuda")
        return qsabench.Candidate(lambda *_: run(shared, torch_scale), implementation=label)

    def ours(x: mx.array, scale: mx.array) -> qsabench.Candidate:
        warning = None if os.environ.get("MLX_USE_CUDA_GRAPHS") == "0" else UNLIKE_LAUNCHES
        label = kernel.implementation(x)
        return qsabench.Candidate(kernel.bind(x, scale), implementation=label, warning=warning)

    return qsabench.Case(
        inputs=lambda: (mx.random.normal((tokens, 2 * width)).astype(mx.bfloat16), mx.array([SCALE])),
        control=qsabench.Deferred(control),
        candidates={"kernel": qsabench.Deferred(ours)},
        view=_steps,
        tolerance=qsabench.Tolerance(max_abs=1, equal_fraction=1 - plain.MOST_DIFFERING),
        bytes=5 * tokens * width,
    )


def _check_machine(backend: str, table: str) -> None:
    if backend != "cuda":
        raise qsabench.Skip("The peers need an NVIDIA GPU.")
    for package in ("torch", "helion"):
        if not importlib.util.find_spec(package):
            raise qsabench.Skip(f"The peers need {package}, which is not installed.")
    if not Path(table).exists() or not table:
        raise qsabench.InputError("Name vLLM's config table for silu_mul_fp8 with --set table=PATH.")


@cache
def _warmed_peers(table: str) -> ModuleType:
    """The peers' module, once other processes have filled the compilers' caches side by side.

    A process that fails costs only time: its shapes are compiled again here, where the error shows.
    """
    sizes = [f"{width}x{tokens}" for width in WIDTHS for tokens in TOKENS]
    count = max(1, min(MOST_COMPILERS, os.cpu_count() or 1))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(qsabench.__file__).parents[1]), *sys.path])
    }
    compilers = [
        subprocess.Popen([sys.executable, PEERS, table, *sizes[first::count]], env=environment)
        for first in range(count)
    ]
    try:
        peers = importlib.import_module(PEERS.stem)
        # The compilers' own start-up is paid here, while there is nothing else to do.
        peers.compile_for(table, 128, 8)
    finally:
        for compiler in compilers:
            compiler.wait()
    # The harness collects garbage after every trial, and need not walk all of torch each time.
    gc.freeze()
    return peers


class _Buffer:
    """An MLX array's own memory on the GPU, for torch to wrap. MLX exports no CUDA array through DLPack."""

    def __init__(self, x: mx.array) -> None:
        # A second handle keeps this buffer alive when the harness gives `x` other values.
        self._array = copy.copy(x)
        locate = mx.fast.cuda_kernel("address_of", ["x"], ["address"], "address[0] = (uint64_t)x;")
        (address,) = locate(
            inputs=[x], output_shapes=[(1,)], output_dtypes=[mx.uint64], grid=(1, 1, 1), threadgroup=(1, 1, 1)
        )
        data = (address.item(), False)
        self.__cuda_array_interface__ = {"shape": x.shape, "typestr": "<i2", "data": data, "version": 2}


def _steps(codes: Any) -> Any:
    """Either side's codes as counts of steps, so that an error of 1 is one code."""
    if isinstance(codes, mx.array):
        return plain.steps(codes)
    bits = codes.view(sys.modules["torch"].uint8).short()
    return bits.where(bits < 0x80, 0x80 - bits)
