"""The linear layers on Apple GPUs: one of the tiled kernels, and then the epilogue in MLX's operations."""

from collections.abc import Callable

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul import metal
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Epilogue, Weight
from qsabench.kernels.matmul.tiled import TiledKernel

# The first has the tile that MLX itself uses on an M5. The second runs on every Mac.
_CHOICES = (
    (metal.MPP_PIECES, TileConfig((64, 128, 256), 8, walk=8)),
    (metal.SIMDGROUP, TileConfig((64, 64, 16), 4, walk=8)),
)


def kernels(epilogue: Epilogue) -> list[Kernel[..., Callable[..., mx.array]]]:
    return [_kernel(epilogue, tiled, config) for tiled, config in _CHOICES]


def _kernel(
    epilogue: Epilogue, tiled: TiledKernel, config: TileConfig
) -> Kernel[..., Callable[..., mx.array]]:
    def bind(x: mx.array, weight: Weight, *_: mx.array) -> Callable[..., mx.array]:
        product = tiled.bind(x, weight, config)
        return lambda x, weight, *operands: epilogue.apply(product(x, weight), *operands)

    return Kernel(
        backend="metal",
        label=tiled.label,
        unsupported=lambda x, weight, *_: tiled.unsupported(x, weight, config),
        probe=lambda x, weight, *_: metal.probe(tiled.name, x, weight, config),
        bind=bind,
    )
