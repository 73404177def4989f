"""What the benchmarks against torch on an NVIDIA GPU share: MLX's arrays as tensors, and CUDA graphs."""

import copy
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import mlx.core as mx

import qsabench


def require(backend: str, package: str = "torch") -> ModuleType:
    """A peer's package. The trial is skipped where the peer cannot run."""
    if backend != "cuda":
        raise qsabench.Skip("The peers need an NVIDIA GPU.")
    if not importlib.util.find_spec(package):
        raise qsabench.Skip(f"This peer needs {package}, which is not installed.")
    return importlib.import_module(package)


def shared(x: mx.array) -> Any:
    """A tensor on the very memory of `x`, or of a contiguous copy if `x` is strided."""
    torch = importlib.import_module("torch")
    dtype = getattr(torch, str(x.dtype).rpartition(".")[2])
    return torch.as_tensor(_Buffer(x), device="cuda").view(dtype).detach()


def in_graph(call: Callable[[], Any]) -> Callable[[], Any]:
    """`call` as the replay of a CUDA graph, which is how MLX launches its work by default."""
    torch = importlib.import_module("torch")
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()

    # The graph holds only addresses, so what `call` reads would otherwise be freed.
    def replay(_kept: object = call) -> Any:
        graph.replay()
        return outputs

    return replay


class _Buffer:
    """An MLX array's own memory on the GPU, for torch to wrap. MLX exports no CUDA array through DLPack."""

    def __init__(self, x: mx.array) -> None:
        # A second handle keeps this buffer alive when the harness gives `x` other values.
        self._array = mx.contiguous(copy.copy(x))
        locate = mx.fast.cuda_kernel("address_of", ["x"], ["address"], "address[0] = (uint64_t)x;")
        (address,) = locate(
            inputs=[self._array.view(mx.uint8)],
            output_shapes=[(1,)],
            output_dtypes=[mx.uint64],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )
        layout = {"shape": x.shape, "typestr": f"<i{x.itemsize}", "data": (address.item(), False)}
        self.__cuda_array_interface__ = layout | {"version": 2}
