"""The linear layers on Hopper: the tile that suits a shape, with the epilogue inside the kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import mlx.core as mx

from qsabench.kernels import cuda_device
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul import cuda, cuda_plan
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Epilogue, QuantizedWeight, Weight, arrays_of

# (M, N, warps). They are few, so that a model with many token counts compiles little.
TILES = {
    cuda.DENSE: ((200, 256, 8), (168, 256, 8), (128, 256, 8)),
    cuda.FUSED: ((248, 128, 8), (192, 128, 8), (184, 192, 12), (128, 128, 8)),
}
# A tile takes as long as this many more rows would. In the `mpp` sweep, tall tiles are a little ahead.
_OVERHEAD_ROWS = 16
# A product needs this many outputs to fill an H100 with tiles.
FEWEST_OUTPUTS = 2**22
# With nothing to fuse and nothing to decode, cuBLAS stays ahead up to this many times that.
_BARE_FACTOR = 4


def configurations(name: str, epilogue: Epilogue = Epilogue.NONE) -> list[TileConfig]:
    """The tiles of a kernel of cuda.py that have room for the epilogue."""
    configs = [TileConfig((m, n, cuda_plan.TILE_K), warps, 0) for m, n, warps in TILES[name]]
    storage = cuda_plan.OperandFormat(mx.bfloat16, 8 if name == cuda.FUSED else cuda_plan.DENSE_BITS)
    return [config for config in configs if not cuda_plan.unsupported_tile(config, storage, epilogue)]


def best_config(
    name: str, m: int, n: int, multiprocessors: int, epilogue: Epilogue, bits: int = cuda_plan.DENSE_BITS
) -> TileConfig:
    """The tile whose waves end soonest, for an [m, n] product. A partial wave costs a whole one."""

    def cost(config: TileConfig) -> int:
        tile_m, tile_n, _ = config.tile
        tiles = -(-m // tile_m) * -(-n // tile_n)
        return -(-tiles // multiprocessors) * (tile_m + _OVERHEAD_ROWS) * tile_n

    best = min(configurations(name, epilogue), key=cost)
    tile_m, tile_n, _ = best.tile
    # A wave reads the fewest bytes when it reads as many of X as of W.
    band = math.sqrt(multiprocessors * tile_n * bits / (tile_m * cuda_plan.DENSE_BITS))
    # The bands are equal, since a short last one would read all of W for few rows.
    rows = -(-m // tile_m)
    return replace(best, walk=-(-rows // math.ceil(rows / band)))


def kernel(epilogue: Epilogue) -> Kernel[..., Callable[..., mx.array]]:
    return Kernel(
        backend="cuda",
        label="CUDA kernel",
        unsupported=partial(_unsupported, epilogue),
        no_gain=partial(_no_gain, epilogue),
        bind=partial(_bind, epilogue),
    )


def _name(weight: Weight) -> str:
    return cuda.FUSED if isinstance(weight, QuantizedWeight) else cuda.DENSE


def _unsupported(epilogue: Epilogue, x: mx.array, weight: Weight, *operands: mx.array) -> str | None:
    shape = (x.shape[0], arrays_of(weight)[0].shape[0])
    if operands and [(y.shape, y.dtype) for y in operands] != [(shape[1:], x.dtype), (shape, x.dtype)]:
        return "the kernel takes one gate for each column and a whole residual, both in X's dtype"
    name = _name(weight)
    return cuda.unsupported(name, x, weight, configurations(name, epilogue)[0], epilogue)


def _no_gain(epilogue: Epilogue, x: mx.array, weight: Weight, *_: mx.array) -> str | None:
    is_bare = epilogue is Epilogue.NONE and not isinstance(weight, QuantizedWeight)
    if x.shape[0] * arrays_of(weight)[0].shape[0] < FEWEST_OUTPUTS * (_BARE_FACTOR if is_bare else 1):
        return "the product is too small for the kernel to gain"
    return None


def _bind(epilogue: Epilogue, x: mx.array, weight: Weight, *_: mx.array) -> Callable[..., mx.array]:
    name, n = _name(weight), arrays_of(weight)[0].shape[0]
    bits = weight.bits if isinstance(weight, QuantizedWeight) else cuda_plan.DENSE_BITS
    config = best_config(name, x.shape[0], n, cuda_device.multiprocessors(), epilogue, bits)
    return cuda.bind(name, x, weight, config, epilogue)
