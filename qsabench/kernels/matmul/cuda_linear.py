"""The linear layers on Hopper: the tile that suits a shape, with the epilogue inside the kernel."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.kernels import cuda_device
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul import cuda, cuda_decode, cuda_plan, plain, routes
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.cuda_plan import OperandFormat
from qsabench.kernels.matmul.plain import Activation, Epilogue, Extras, QuantizedWeight, Weight, shape_of

Layer = Callable[..., mx.array]

# (M, N, warps). They are few, so that a model with many token counts compiles little.
TILES = {
    cuda.DENSE: ((200, 256, 8), (192, 256, 8), (176, 256, 8), (168, 256, 8), (128, 256, 8)),
    cuda.FUSED: (
        (256, 128, 8),
        (248, 128, 8),
        (192, 128, 8),
        (184, 192, 12),
        (128, 128, 8),
        (128, 64, 4),
        (64, 64, 4),
    ),
    cuda.INT8: ((208, 256, 8), (192, 256, 8), (176, 256, 8), (128, 256, 8), (128, 128, 4), (64, 128, 4)),
}
_FORMATS = {
    cuda.DENSE: OperandFormat(mx.bfloat16),
    cuda.FUSED: OperandFormat(mx.bfloat16, bits=8),
    cuda.INT8: OperandFormat(mx.bfloat16, int8=True),
}
# A tile takes as long as this many more rows would. A step decodes its weights however few rows it has.
_OVERHEAD_ROWS = {cuda.DENSE: 16, cuda.INT8: 16, cuda.FUSED: 48}
# One group of four warps leaves the tensor cores idle between its steps, and takes this much longer.
_LONE_GROUP = 1.4
# With dense weights, cuBLAS is ahead unless the tiles' useful products fill this share of their waves' time.
_LEAST_BUSY = 0.84


def configurations(name: str, epilogue: Epilogue = Epilogue.NONE) -> list[TileConfig]:
    """The tiles of a kernel of cuda.py that have room for the epilogue."""
    storage = _FORMATS[name]
    configs = [TileConfig((m, n, storage.tile_k), warps, 0) for m, n, warps in TILES[name]]
    fitting = [config for config in configs if not cuda_plan.unsupported_tile(config, storage, epilogue)]
    if epilogue is not Epilogue.RESIDUAL:
        return fitting
    # A tile that can hold none of its rows waits for all of its residual, which takes three times as long.
    return [config for config in fitting if cuda_plan.plan(config, storage, epilogue).held]


def best_config(
    name: str, m: int, n: int, multiprocessors: int, epilogue: Epilogue, bits: int = cuda_plan.DENSE_BITS
) -> TileConfig:
    """The tile whose waves end soonest, for an [m, n] product. A partial wave costs a whole one."""
    best = min(configurations(name, epilogue), key=partial(_cost, name, m, n, multiprocessors))
    tile_m, tile_n, _ = best.tile
    # A wave reads the fewest bytes when it reads as many of X as of W.
    band = math.sqrt(multiprocessors * tile_n * bits / (tile_m * cuda_plan.DENSE_BITS))
    # The bands are equal, since a short last one would read all of W for few rows.
    rows = -(-m // tile_m)
    return replace(best, walk=-(-rows // math.ceil(rows / band)))


def _cost(name: str, m: int, n: int, multiprocessors: int, config: TileConfig) -> float:
    """The time of all waves, as the number of outputs that a multiprocessor could compute in it."""
    tile_m, tile_n, _ = config.tile
    waves = math.ceil(math.ceil(m / tile_m) * math.ceil(n / tile_n) / multiprocessors)
    return waves * (tile_m + _OVERHEAD_ROWS[name]) * tile_n * (_LONE_GROUP if config.simdgroups == 4 else 1)


def kernel(epilogue: Epilogue, for_int8: bool = False) -> Kernel[..., Layer]:
    return Kernel(
        backend="cuda",
        label=f"CUDA kernel {cuda.INT8}" if for_int8 else "CUDA kernel",
        unsupported=partial(_unsupported, epilogue),
        no_gain=None if for_int8 else partial(_no_gain, epilogue),
        bind=partial(_bind, epilogue),
    )


def decoding_kernel() -> Kernel[..., Layer]:
    """Our decoding, which is quicker than `mx.dequantize`, and then MLX's product, which suits any shape."""

    def unsupported(x: mx.array, weight: Weight, **_: Any) -> str | None:
        return cuda.unsupported(cuda.FUSED, x, weight, configurations(cuda.FUSED)[0])

    def bind(x: mx.array, weight: QuantizedWeight, **_: Any) -> Layer:
        storage = OperandFormat(x.dtype, weight.bits, weight.group_size)
        decode = cuda_decode.bind_decode(storage, *shape_of(weight))
        return lambda x, weight, **options: plain.finished(Epilogue.NONE, x, decode(weight), **options)

    return Kernel(
        backend="cuda",
        label="CUDA kernel decode, then MLX's matmul",
        unsupported=unsupported,
        no_gain=partial(routes.passes_over, (routes.DECODE,), Epilogue.NONE),
        bind=bind,
    )


def _name(weight: Weight) -> str:
    return cuda.kernels_for(weight)[-1]


def _no_gain(epilogue: Epilogue, x: mx.array, weight: Weight, *_: mx.array, **__: Any) -> str | None:
    variants = (routes.KERNEL, cuda.DENSE, cuda.FUSED, cuda.DECODE_FIRST)
    if reason := routes.passes_over(variants, epilogue, x, weight):
        return reason
    if isinstance(weight, QuantizedWeight) or routes.route(epilogue, x, weight).is_exact:
        return None
    # A neighbour's entry cannot know how the waves of this shape come out.
    m, n, multiprocessors = len(x), shape_of(weight)[0], cuda_device.multiprocessors()
    cost = min(
        _cost(cuda.DENSE, m, n, multiprocessors, config) for config in configurations(cuda.DENSE, epilogue)
    )
    return (
        "the tiles would leave much of the GPU idle" if m * n < _LEAST_BUSY * multiprocessors * cost else None
    )


def _unsupported(epilogue: Epilogue, x: Activation, weight: Weight, *_: mx.array, **__: Any) -> str | None:
    name = _name(weight)
    return cuda.unsupported(name, x, weight, configurations(name, epilogue)[0], epilogue)


def _bind(epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any) -> Layer:
    route = routes.route(epilogue, x, weight)
    name, config = route.variant, route.config
    if config is None or cuda.unsupported(name, x, weight, config, epilogue):
        name, bits = (
            _name(weight),
            weight.bits if isinstance(weight, QuantizedWeight) else cuda_plan.DENSE_BITS,
        )
        config = best_config(
            name, x.shape[0], shape_of(weight)[0], cuda_device.multiprocessors(), epilogue, bits
        )
    return cuda.bind(name, x, weight, config, epilogue, Extras.of(*operands, **options))
