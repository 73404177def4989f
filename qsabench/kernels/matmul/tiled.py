"""What a matmul kernel declares beyond any other kernel: its name, and the tiles that are worth trying."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Weight

Product = Callable[[mx.array, Weight], mx.array]


@dataclass(frozen=True, eq=False, kw_only=True)
class TiledKernel(Kernel[[mx.array, Weight, TileConfig], Product]):
    """`name` is the kernel's variant in the `mpp` scenario.

    `configurations(depth, bits)` lists its tiles for a product over `depth`, with weights of that many bits
    (None for dense ones). The list is empty if the kernel does not take such weights.
    While `superseded()` is true, this machine has a better kernel, and this one is swept only on request.
    """

    name: str
    configurations: Callable[[int, int | None], tuple[TileConfig, ...]]
    superseded: Callable[[], bool] = lambda: False
