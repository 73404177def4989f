"""Our `silu_mul_fp8` kernel against `torch.compile`, and against Helion with a table's configs.

    qsabench run benchmarks/silu_mul_fp8_peers.py --filter 'torch_compile*'
    qsabench run benchmarks/silu_mul_fp8_peers.py --filter 'helion/*' --set table=PATH

It needs an NVIDIA GPU and torch. The second also needs helion==1.4.0, and as `table` vLLM 0.17's
`vllm/kernels/helion/configs/silu_mul_fp8.json`, or a later one. The peer is the control, so a speedup
above 1 is ours. Both sides read one input buffer. docs/kernels/silu-mul-fp8.md says how they differ.

MLX puts even one kernel in a CUDA graph, where it takes longer by a fraction of a microsecond. So the peer is
replayed from a graph too. `--set launch=stream` calls it plainly, which MLX_USE_CUDA_GRAPHS=0 matches.
"""

import gc
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx
from _torch_on_gpu import in_graph, require, shared

import qsabench
from qsabench.kernels.silu_mul_fp8 import kernel, plain

# Every width of vLLM's table, and every tenth of its 51 token counts from the first to the last.
WIDTHS = (2048, 2880, 4096, 8192, 11008, 14336)
TOKENS = (1, 64, 144, 224, 352, 512)
SCALE = 0.5
PEERS = Path(__file__).with_name("_silu_mul_fp8_torch.py")
# The processes that compile the peers ahead. Once the caches on disk are full, 0 starts sooner.
COMPILERS = 16
LAUNCHES = {"graph": "in a CUDA graph", "stream": "on a stream"}
UNLIKE_LAUNCHES = "Only one side was launched in a CUDA graph, which adds to its device time."


@qsabench.benchmark(intermediate=WIDTHS, numtokens=TOKENS)
def helion(
    intermediate: int,
    numtokens: int,
    backend: str,
    table: str = "",
    launch: str = "graph",
    compilers: int = COMPILERS,
) -> qsabench.Case:
    def peer() -> tuple[Callable[..., Any], str]:
        require(backend, "helion")
        if not table or not Path(table).exists():
            raise qsabench.InputError("Name vLLM's config table for silu_mul_fp8 with --set table=PATH.")
        label = f"Helion {importlib.metadata.version('helion')}, dynamic token count, the table's config"
        return _warmed_peers(table, compilers).helion_with(table, intermediate, numtokens), label

    return _case(peer, intermediate, numtokens, backend, launch)


@qsabench.benchmark(intermediate=WIDTHS, numtokens=TOKENS)
def torch_compile(
    intermediate: int, numtokens: int, backend: str, launch: str = "graph", compilers: int = COMPILERS
) -> qsabench.Case:
    def peer() -> tuple[Callable[..., Any], str]:
        label = f"torch.compile {importlib.metadata.version('torch')}, static shapes"
        return _warmed_peers("", compilers).compiled(), label

    return _case(peer, intermediate, numtokens, backend, launch)


@qsabench.benchmark(intermediate=WIDTHS, numtokens=(TOKENS[0], TOKENS[-1]))
def torch_compile_default(
    intermediate: int, numtokens: int, backend: str, compilers: int = COMPILERS
) -> qsabench.Case:
    """Called from Python, as `torch.compile` is by default. This is for the queued clock."""
    return torch_compile(intermediate, numtokens, backend, "stream", compilers)


def _case(
    peer: Callable[[], tuple[Callable[..., Any], str]], width: int, tokens: int, backend: str, launch: str
) -> qsabench.Case:
    if launch not in LAUNCHES:
        raise qsabench.InputError(f"launch={launch} is not available. Choose from: {', '.join(LAUNCHES)}.")

    def control(x: mx.array, scale: mx.array) -> qsabench.Candidate:
        torch = require(backend)
        run, label = peer()
        call = partial(run, shared(x), torch.tensor(scale.tolist(), device="cuda"))
        launched = in_graph(call) if launch == "graph" else call
        return qsabench.Candidate(lambda *_: launched(), implementation=f"{label}, {LAUNCHES[launch]}")

    def ours(x: mx.array, scale: mx.array) -> qsabench.Candidate:
        own = "stream" if os.environ.get("MLX_USE_CUDA_GRAPHS") == "0" else "graph"
        return qsabench.Candidate(
            lambda x, _: kernel.silu_mul_fp8(x, SCALE),
            implementation=f"{kernel.implementation(x)}, {LAUNCHES[own]}",
            warning=None if own == launch else UNLIKE_LAUNCHES,
        )

    return qsabench.Case(
        inputs=lambda: (mx.random.normal((tokens, 2 * width)).astype(mx.bfloat16), mx.array([SCALE])),
        control=qsabench.Deferred(control),
        candidates={"kernel": qsabench.Deferred(ours)},
        view=_steps,
        tolerance=qsabench.Tolerance(max_abs=1, equal_fraction=1 - plain.MOST_DIFFERING),
        bytes=5 * tokens * width,
    )


@cache
def _warmed_peers(table: str, most: int) -> ModuleType:
    """The peers' module, once other processes have filled the compilers' caches side by side.

    A process that fails costs only time: its shapes are compiled again here, where the error shows.
    """
    sizes = [f"{width}x{tokens}" for width in WIDTHS for tokens in TOKENS]
    count = min(most, os.cpu_count() or 1)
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


def _steps(codes: Any) -> Any:
    """Either side's codes as counts of steps, so that an error of 1 is one code."""
    if isinstance(codes, mx.array):
        return plain.steps(codes)
    bits = codes.view(sys.modules["torch"].uint8).short()
    return bits.where(bits < 0x80, 0x80 - bits)
