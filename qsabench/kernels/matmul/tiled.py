"""What a matmul kernel declares beyond any other kernel: its name, and the tiles that are worth trying."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Activation, Weight

Product = Callable[[Activation, Weight], mx.array]


@dataclass(frozen=True, eq=False, kw_only=True)
class TiledKernel(Kernel[[Activation, Weight, TileConfig], Product]):
    """`name` is the kernel's variant in the `mpp` scenario.

    `configurations(depth, bits)` lists its tiles for a product over `depth`, with weights of that many bits
    (None for dense ones). The list is empty if the kernel does not take such weights.
    While `superseded()` is true, this machine has a better kernel, and this one is swept only on request.
    An `int8` kernel takes an `Int8Activation` and an `Int8Weight`, and nothing else.
    """

    name: str
    configurations: Callable[[int, int | None], tuple[TileConfig, ...]]
    superseded: Callable[[], bool] = lambda: False
    int8: bool = False
