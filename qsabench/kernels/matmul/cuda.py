"""The tiled matmul on NVIDIA Hopper GPUs: its kernels, their configurations and their limits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.kernels import cuda_device
from qsabench.kernels.int8 import Int8Activation, Int8Weight, unlike_int8
from qsabench.kernels.matmul import cuda_decode, cuda_launch, cuda_mma, cuda_plan
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.cuda_plan import OperandFormat
from qsabench.kernels.matmul.plain import (
    NO_EXTRAS,
    Activation,
    Epilogue,
    Extras,
    QuantizedWeight,
    Weight,
    arrays_of,
    shape_of,
)
from qsabench.kernels.matmul.tiled import Product as Product
from qsabench.kernels.matmul.tiled import TiledKernel

DENSE = "wgmma"
DECODE_FIRST = "decode_then_wgmma"
FUSED = "wgmma_fused"
INT8 = "wgmma_int8"
FEW_ROWS = "mma_fused"

BITS = (4, 8)
GROUP_SIZES = (32, 64, 128)

# (M, N, warps). The heights differ because the best one leaves the fewest multiprocessors idle in the last
# wave of tiles, which depends on the shape.
LARGEST_TILES = ((200, 256, 8), (168, 256, 8))
SMALLER_TILES = ((128, 256, 8), (192, 192, 12), (248, 128, 8), (128, 128, 8))
FUSED_TILES = ((248, 128, 8), (192, 128, 8), (192, 192, 12), (184, 192, 12))
INT8_TILES = ((208, 256, 8), (192, 256, 8), (176, 256, 8), (128, 256, 8))
WALKS = (0, 8, 12)


def configurations(bits: int | None) -> dict[str, tuple[TileConfig, ...]]:
    """Each kernel for weights of this many bits (None: dense), with the configurations worth trying."""
    if bits is None:
        return {DENSE: _grid(LARGEST_TILES + SMALLER_TILES)}
    return {DECODE_FIRST: _grid(LARGEST_TILES), FUSED: _grid(FUSED_TILES)}


def unsupported(
    kernel: str, x: Activation, weight: Weight, config: TileConfig, epilogue: Epilogue = Epilogue.NONE
) -> str | None:
    """Why this kernel cannot multiply these operands here, if it cannot."""
    return (
        _unsupported_operands(kernel, x, weight)
        or _unsupported_epilogue(weight, epilogue)
        or unsupported_tile(kernel, config, _format(x, weight), epilogue)
        or cuda_device.hopper_unavailable()
    )


def unsupported_tile(
    kernel: str, config: TileConfig, storage: OperandFormat, epilogue: Epilogue
) -> str | None:
    if kernel == FEW_ROWS:
        return cuda_mma.unsupported_tile(config)
    return cuda_plan.unsupported_tile(config, _tile_format(kernel, storage), epilogue)


def bind(
    kernel: str,
    x: Activation,
    weight: Weight,
    config: TileConfig,
    epilogue: Epilogue = Epilogue.NONE,
    extras: Extras = NO_EXTRAS,
) -> Callable[..., mx.array]:
    """Compile a kernel and fix its launch. The function returned takes any operands shaped like these.

    With the residual epilogue it also takes a gate, [N], and a residual, [M, N]. With `extras` it takes the
    keywords `bias`, [N], and `index`, int32 [M], for a gate of [gates, N].
    """
    if reason := unsupported(kernel, x, weight, config, epilogue):
        raise ValueError(f"{kernel} cannot run: {reason}")
    m, (n, k) = x.shape[0], shape_of(weight)
    storage = _format(x, weight)
    if kernel == FEW_ROWS:
        multiply = cuda_mma.bind(storage, config, epilogue, extras, m, n, k)
    else:
        plan = cuda_plan.plan(config, _tile_format(kernel, storage), epilogue, extras)
        multiply = cuda_launch.bind(plan, config.walk, m, n, k)
    inputs = _inputs(kernel, storage, n, k)
    bound = _layout(x, weight)
    if epilogue is Epilogue.RESIDUAL:
        bound += [((extras.gates, n) if extras.gates else (n,), x.dtype), ((m, n), x.dtype)]
    if extras.bias:
        bound.append(((n,), x.dtype))
    if extras.gates:
        bound.append(((m,), mx.int32))

    def product(x: Activation, weight: Weight, *operands: mx.array, **options: Any) -> mx.array:
        operands += tuple(options[name] for name in ("bias", "index") if name in options)
        # The sizes are part of the launch, so smaller arrays would be read past their ends.
        if (given := _layout(x, weight, *operands)) != bound:
            raise ValueError(f"{kernel} was bound to operands {bound}, not {given}")
        return multiply(*inputs(x, weight), *operands)

    return product


def _inputs(
    kernel: str, storage: OperandFormat, n: int, k: int
) -> Callable[[Any, Any], tuple[mx.array, ...]]:
    """The function that turns X and a weight into the first arrays that the kernel takes."""
    if kernel == DECODE_FIRST:
        decode = cuda_decode.bind_decode(storage, n, k)
        return lambda x, weight: (x, decode(weight))
    if kernel == INT8:
        return lambda x, weight: (x.codes, weight.codes, x.scales, weight.scales)
    return lambda x, weight: (x, *arrays_of(weight))


def _grid(tiles: tuple[tuple[int, int, int], ...], tile_k: int = cuda_plan.TILE_K) -> tuple[TileConfig, ...]:
    return tuple(TileConfig((m, n, tile_k), warps, walk) for m, n, warps in tiles for walk in WALKS)


def _layout(*operands: Activation | Weight) -> list[tuple[tuple[int, ...], mx.Dtype]]:
    return [(array.shape, array.dtype) for operand in operands for array in arrays_of(operand)]


def _format(x: Activation, weight: Weight) -> OperandFormat:
    if isinstance(weight, QuantizedWeight):
        return OperandFormat(x.dtype, weight.bits, weight.group_size)
    return OperandFormat(x.dtype, int8=isinstance(weight, Int8Weight))


def _tile_format(kernel: str, storage: OperandFormat) -> OperandFormat:
    """The format in which the weights reach the tiled kernel."""
    return OperandFormat(storage.dtype) if kernel == DECODE_FIRST else storage


def kernels_for(weight: Weight) -> list[str]:
    """The kernels that take weights of this kind."""
    if isinstance(weight, Int8Weight):
        return [INT8]
    return [FEW_ROWS, DECODE_FIRST, FUSED] if isinstance(weight, QuantizedWeight) else [DENSE]


def _unsupported_operands(kernel: str, x: Activation, weight: Weight) -> str | None:
    if kernel not in (kernels := kernels_for(weight)):
        return f"these weights need {' or '.join(kernels)}, not {kernel}"
    if x.dtype not in cuda_plan.PTX_TYPES:
        return f"the kernel takes bfloat16 or float16, not {x.dtype}"
    if any(array.ndim != 2 or array.size == 0 for array in (*arrays_of(x), *arrays_of(weight))):
        return "the operands must be matrices, and not empty"
    if isinstance(x, Int8Activation) or isinstance(weight, Int8Weight):
        return unlike_int8(x, weight)
    n, k = arrays_of(weight)[0].shape[0], x.shape[1]
    expected = [((n, k), x.dtype)]
    if isinstance(weight, QuantizedWeight):
        if weight.bits not in BITS or weight.group_size not in GROUP_SIZES:
            return "the kernel decodes 4 or 8 bits in groups of 32, 64 or 128"
        if k % weight.group_size:
            return f"X's width, {k}, is not a whole number of groups"
        expected = [((n, k * weight.bits // 32), mx.uint32), *2 * [((n, k // weight.group_size), x.dtype)]]
    if _layout(weight) != expected:
        return "the weights differ from X in dtype or width"
    return None


def _unsupported_epilogue(weight: Weight, epilogue: Epilogue) -> str | None:
    multiple = cuda_launch.ROW_MULTIPLE * epilogue.halves
    if epilogue is not Epilogue.NONE and arrays_of(weight)[0].shape[0] % multiple:
        return f"{epilogue.value} needs a weight whose rows are a multiple of {multiple}"
    return None


def _tiled_kernel(name: str) -> TiledKernel:
    int8_tiles = _grid(INT8_TILES, 2 * cuda_plan.TILE_K)
    return TiledKernel(
        backend="cuda",
        name=name,
        label=f"CUDA kernel {name}",
        configurations=lambda depth, bits: int8_tiles if name == INT8 else configurations(bits).get(name, ()),
        int8=name == INT8,
        unsupported=partial(unsupported, name),
        bind=partial(bind, name),
    )


KERNELS = tuple(map(_tiled_kernel, (DENSE, DECODE_FIRST, FUSED, INT8)))
