"""The tiled matmul's kernels on every back end, with MLX's own product as the fallback."""

import mlx.core as mx

from qsabench.kernels.dispatch import Choice, Operator
from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul import cpu, cuda, metal, metal_linear, plain
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Activation, QuantizedWeight, Weight
from qsabench.kernels.matmul.tiled import Product, TiledKernel
from qsabench.kernels.probe import noise


def tiled_kernels(backend: str, depth: int, bits: int | None, int8: bool = False) -> dict[str, TiledKernel]:
    """A back end's kernels that have tiles to try for such a product, by name."""
    return {
        kernel.name: kernel
        for kernel in MATMUL.kernels_for(backend)
        if isinstance(kernel, TiledKernel) and kernel.int8 == int8 and kernel.configurations(depth, bits)
    }


def _plain(x: Activation, weight: Weight, config: TileConfig, /) -> Choice[Product]:
    return Choice(plain.matmul, "plain MLX")


def _example(kernel: object) -> tuple[Activation, Weight, TileConfig]:
    """Dense weights where the kernel takes them, and 8-bit ones otherwise, with its first tile."""
    if not isinstance(kernel, TiledKernel):
        raise TypeError("a matmul kernel should be a TiledKernel, which lists the tiles that it takes")
    depth = 256
    x, weight = noise((21, depth), mx.bfloat16, seed=0), noise((19, depth), mx.bfloat16, seed=1)
    if kernel.int8:
        return Int8Activation.of(x), Int8Weight.of(weight), kernel.configurations(depth, None)[0]
    if dense := kernel.configurations(depth, None):
        return x, weight, dense[0]
    return x, QuantizedWeight.of(weight, 8), kernel.configurations(depth, 8)[0]


# `MATMUL.choose(x, weight, config).function` multiplies any operands that are shaped like these.
MATMUL: Operator[[Activation, Weight, TileConfig], Product] = Operator("matmul", _plain, _example)
MATMUL.register(*cuda.KERNELS)
MATMUL.register(*metal.KERNELS, metal_linear.TILED_INT8)
MATMUL.register(cpu.KERNEL)
