"""The tiled matmul in MLX operations, so that there is something to sweep without a GPU."""

from functools import partial

from qsabench.kernels.int8 import Int8Weight
from qsabench.kernels.matmul import plain
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.tiled import TiledKernel

_GRID = tuple(TileConfig(tile, 1, walk) for tile in ((16, 32, 256), (32, 64, 512)) for walk in (0, 8))

KERNEL = TiledKernel(
    backend="cpu",
    name="tiled",
    label="MLX operations, by tile",
    configurations=lambda depth, bits: _GRID,
    unsupported=lambda x, weight, config: "it takes no int8" if isinstance(weight, Int8Weight) else None,
    bind=lambda x, weight, config: partial(plain.tiled_matmul, config=config),
)
