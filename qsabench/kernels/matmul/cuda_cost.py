"""Which kernel and tile should be quickest for a linear layer's shape on Hopper.

A table cannot say this for a shape that it does not hold, since a few more rows can start another wave of
tiles. The constants were fitted on an H100, to random shapes.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.matmul import cuda, cuda_mma, cuda_plan, routes
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.cuda_plan import DENSE_BITS, OperandFormat
from qsabench.kernels.matmul.plain import Epilogue

# (M, N, warps). They are few, so that a model with many token counts compiles little.
TILES = {
    cuda.DENSE: ((200, 256, 8), (192, 256, 8), (176, 256, 8), (168, 256, 8), (128, 256, 8)),
    cuda.FUSED: (
        (256, 128, 8),
        (248, 128, 8),
        (192, 128, 8),
        (184, 192, 12),
        (128, 192, 12),
        (128, 128, 8),
        (128, 64, 4),
        (64, 192, 12),
        (64, 64, 4),
    ),
    cuda.FEW_ROWS: ((8, 32, 8), (16, 32, 8), (32, 32, 8), (32, 64, 4)),
    cuda.INT8: ((208, 256, 8), (192, 256, 8), (176, 256, 8), (128, 256, 8), (128, 128, 4), (64, 128, 4)),
}
_FORMATS = {
    cuda.DENSE: OperandFormat(mx.bfloat16),
    cuda.FUSED: OperandFormat(mx.bfloat16, bits=8),
    cuda.INT8: OperandFormat(mx.bfloat16, int8=True),
}
# A tile takes as long as this many more rows would. A step decodes its weights however few rows it has.
_OVERHEAD_ROWS = {cuda.DENSE: 16, cuda.INT8: 16, cuda.FUSED: 72}
# One group of four warps leaves the tensor cores idle between its steps, and takes this much longer.
_LONE_GROUP = 1.4
# With dense weights, cuBLAS is ahead unless the tiles' useful products fill this share of their waves' time.
_LEAST_BUSY = 0.84

# From here on, times are in microseconds, and rates are for one of them.
# The multiply-adds of one multiprocessor, at the power cap.
_FUSED_PRODUCTS, _CUBLAS_PRODUCTS = 3.6e6, 2.65e6
_MEMORY_BYTES = 2.6e6
# How much later than mma.cu these begin: after filling a ring, or a second launch and cuBLAS's own start.
_FUSED_START, _DECODING_START = 3, 14
# A step of mma.cu: for each byte of W, for each row of X, and the wait for its loads.
_STEP_BYTE, _STEP_ROW, _STEP_WAIT = 1.13e-5, 4.7e-3, 0.33
# Under this many rows, MLX multiplies these weights for each row, and is quicker than dequantising them.
_MLX_ROWS, _MLX_WEIGHTS = 6, 1.7e6
# The host needs this long to launch each, so a quicker product gains nothing.
_LAUNCH = {cuda.FEW_ROWS: 15, cuda.FUSED: 17, routes.DECODE: 30}
# A model's host needs about this long for each layer, so a quicker product would only leave the GPU waiting.
_HOST_BOUND = 40


@dataclass(frozen=True)
class ProductShape:
    """A product of [m, k] and [n, k], on a GPU of so many multiprocessors."""

    m: int
    n: int
    k: int
    multiprocessors: int
    epilogue: Epilogue = Epilogue.NONE
    bits: int = DENSE_BITS


def configurations(name: str, epilogue: Epilogue = Epilogue.NONE) -> list[TileConfig]:
    """The tiles of a kernel of cuda.py that have room for the epilogue."""
    if name == cuda.FEW_ROWS:
        return [TileConfig((m, n, cuda_mma.TILE_K), warps) for m, n, warps in TILES[name]]
    storage = _FORMATS[name]
    configs = [TileConfig((m, n, storage.tile_k), warps, 0) for m, n, warps in TILES[name]]
    fitting = [config for config in configs if not cuda_plan.unsupported_tile(config, storage, epilogue)]
    if epilogue is not Epilogue.RESIDUAL:
        return fitting
    # A tile that can hold none of its rows waits for all of its residual, which takes three times as long.
    return [config for config in fitting if cuda_plan.plan(config, storage, epilogue).held]


def best_config(name: str, shape: ProductShape) -> TileConfig:
    """The tile whose waves end soonest. A partial wave costs a whole one."""
    if name == cuda.FEW_ROWS:
        # A tile's empty rows take registers, and so leave room for fewer blocks.
        filled = [config for config in configurations(name) if config.tile[0] < max(2 * shape.m, 16)]
        return min(filled, key=partial(_few_rows_time, shape))
    best = min(configurations(name, shape.epilogue), key=partial(_outputs, name, shape))
    tile_m, tile_n, _ = best.tile
    # A wave reads the fewest bytes when it reads as many of X as of W.
    band = math.sqrt(shape.multiprocessors * tile_n * shape.bits / (tile_m * DENSE_BITS))
    # The bands are equal, since a short last one would read all of W for few rows.
    rows = ceil_div(shape.m, tile_m)
    return replace(best, walk=ceil_div(rows, math.ceil(rows / band)))


def fills_its_waves(shape: ProductShape) -> bool:
    """Whether the dense kernel should be ahead of cuBLAS."""
    outputs = _outputs(cuda.DENSE, shape, best_config(cuda.DENSE, shape))
    return shape.m * shape.n >= _LEAST_BUSY * shape.multiprocessors * outputs


def is_bound_by_host(shape: ProductShape) -> bool:
    """Whether MLX's own quantised product is too short for another kernel to gain."""
    return shape.m < _MLX_ROWS and shape.m * shape.n * shape.k / _MLX_WEIGHTS < _HOST_BOUND


def quickest_quantised(shape: ProductShape) -> str:
    """One of the two kernels that decode in registers, or `routes.DECODE`."""
    fused = _outputs(cuda.FUSED, shape, best_config(cuda.FUSED, shape)) * shape.k / _FUSED_PRODUCTS
    times = {
        cuda.FEW_ROWS: _few_rows_time(shape, best_config(cuda.FEW_ROWS, shape)),
        cuda.FUSED: _FUSED_START + max(fused, shape.n * shape.k * shape.bits / 8 / _MEMORY_BYTES),
        routes.DECODE: _decoding_time(shape),
    }
    return min(times, key=lambda form: max(times[form], _LAUNCH[form]))


def _waves(shape: ProductShape, config: TileConfig) -> int:
    tile_m, tile_n, _ = config.tile
    return ceil_div(ceil_div(shape.m, tile_m) * ceil_div(shape.n, tile_n), shape.multiprocessors)


def _outputs(name: str, shape: ProductShape, config: TileConfig) -> float:
    """The time of all waves, as the number of outputs that a multiprocessor could compute in it."""
    tile_m, tile_n, _ = config.tile
    outputs = _waves(shape, config) * (tile_m + _OVERHEAD_ROWS[name]) * tile_n
    return outputs * _LONE_GROUP if config.simdgroups == 4 else outputs


def _few_rows_time(shape: ProductShape, config: TileConfig) -> float:
    tile_m, tile_n, tile_k = config.tile
    steps = shape.k / tile_k
    # Decoding a weight costs as much as reading five more bits of it, and each warp ends with half a step.
    step = _STEP_BYTE * tile_n * tile_k * (shape.bits + 5) / 8 + _STEP_ROW * min(tile_m, shape.m)
    return (
        _waves(shape, config) * (steps + config.simdgroups / 2) * step
        + steps / config.simdgroups * _STEP_WAIT
    )


def _decoding_time(shape: ProductShape) -> float:
    weights, outputs = shape.n * shape.k, shape.m * shape.n
    products = shape.m * weights / shape.multiprocessors / _CUBLAS_PRODUCTS
    moved = weights * (shape.bits / 8 + 2) + outputs * (1 if shape.epilogue is Epilogue.NONE else 4)
    return _DECODING_START + moved / _MEMORY_BYTES + max(products, 2 * weights / _MEMORY_BYTES)
