"""Tiled Y = X · Wᵀ on Apple GPUs: two MPP `matmul2d` kernels, and a `simdgroup_matrix` one for every Mac."""

import math
import platform
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Activation, QuantizedWeight, Weight, shape_of
from qsabench.kernels.matmul.tiled import Product, TiledKernel
from qsabench.kernels.probe import Defect, KernelFunction, check, noise, prefilled
from qsabench.kernels.source import fixed_launch, read_source

DTYPES = (mx.bfloat16, mx.float16, mx.float32)
BITS = (8, 4)

# Each kernel's .metal files. The last has the body, and the others lend their headers.
_FILES = {
    "mpp": ["mpp"],
    "mpp_pieces": ["mpp", "mpp_pieces"],
    "mpp_layer": ["mpp", "mpp_layer"],
    "simdgroup": ["simdgroup"],
}
WALKS = (0, 8)
# Tile M, tile N and simdgroups.
MPP_SHAPES = ((64, 128, 4), (64, 128, 8), (128, 128, 4), (128, 128, 8), (128, 256, 8), (64, 256, 8))
_MPP_STEPS = (128, 256, 512)
# The side of the piece that each simdgroup of mpp_pieces.metal multiplies.
_PIECE = 32
# Apple's guide starts from the first, and MLX uses the second on an M5, with these two steps of K.
PIECED_SHAPES = ((64, 64, 4), (64, 128, 8))
_PIECED_STEPS = (64, 256)
_SIMDGROUP_TILES = (((64, 64, 16), 4), ((64, 64, 32), 4), ((64, 32, 32), 4), ((32, 64, 16), 2))

# matmul2d has bfloat from macOS 26.1, and MLX itself trusts it from 26.2.
_MPP_MACOS = (26, 2)
_SIMD_WIDTH = 32
_MAX_THREADS = 1024
_MAX_GRID = 2**31 - 1
_THREADGROUP_BYTES = 32 * 1024
# MLX passes a smaller input in the constant address space, which the kernels cannot read from.
MIN_ELEMENTS = 8
_DECODED_PER_THREAD = 8
_DECODE_THREADS = 256


def configurations(depth: int) -> dict[str, tuple[TileConfig, ...]]:
    """Each kernel's grid for a product over `depth`.

    A tile K that leaves a remainder sends every MPP tile down the slower, edge-tested path. It is left
    out, unless they all do.
    """
    grids = {
        "mpp": stepped(MPP_SHAPES, _MPP_STEPS, depth),
        "mpp_pieces": stepped(PIECED_SHAPES, _PIECED_STEPS, depth),
        "simdgroup": _SIMDGROUP_TILES,
    }
    return {
        kernel: tuple(TileConfig(tile, simdgroups, walk) for tile, simdgroups in tiles for walk in WALKS)
        for kernel, tiles in grids.items()
    }


@cache
def mpp_unavailable() -> str | None:
    """Why this machine cannot use MPP, if it cannot."""
    if not mx.metal.is_available():
        return "MPP needs an Apple GPU"
    release = platform.mac_ver()[0]
    version = tuple(int(part) for part in release.split(".") if part.isdigit())
    # A Python built with an old SDK is told 10.16 or 16.0 in place of the truth. The probe then decides.
    misreported = not version or version[0] in (10, 16)
    if not misreported and version < _MPP_MACOS:
        return f"MPP needs macOS {_MPP_MACOS[0]}.{_MPP_MACOS[1]} or later, and this is {release}"
    like = mx.zeros((1, 128), mx.bfloat16)
    failure = probe("mpp", like, like, TileConfig((64, 128, 128), 4))
    return failure and Defect(f"MPP does not work on this Mac: {failure}")


def unsupported(kernel: str, x: Activation, weight: Weight, config: TileConfig) -> str | None:
    """Why no Mac can run this configuration on these operands, if none can. See also `mpp_unavailable`."""
    return _unsupported_operands(x, weight) or unsupported_launch(kernel, x, weight, config)


def unsupported_launch(kernel: str, x: Activation, weight: Weight, config: TileConfig) -> str | None:
    if reason := _unsupported_config(kernel, config):
        return reason
    n, depth = shape_of(weight)
    decoders = n * depth // _DECODED_PER_THREAD if isinstance(weight, QuantizedWeight) else 0
    if max(_tiles(x.shape[0], n, config) * _SIMD_WIDTH * config.simdgroups, decoders) > _MAX_GRID:
        return "the product needs more threads than one launch can have"
    return None


def bind(kernel: str, x: Activation, weight: Weight, config: TileConfig) -> Product:
    """Fix the launches for operands of these shapes and this dtype. Each call decodes a quantised weight."""
    if reason := unsupported(kernel, x, weight, config):
        raise ValueError(reason)
    return _bind(matmul_kernel(kernel), decoder(weight), x, weight, config)


def probe(kernel: str, x: Activation, weight: Weight, config: TileConfig) -> str | None:
    """Why this configuration fails on a small ragged product of operands like these, if it does."""
    if reason := unsupported(kernel, x, weight, config):
        return reason
    small_x, small, expected = small_product(x, weight, config)

    def run() -> list[mx.array]:
        multiply, dense = prefilled(matmul_kernel(kernel)), decoder(small, for_probe=True)
        return [_bind(multiply, dense, small_x, small, config)(small_x, small)]

    return check(run, [expected.astype(x.dtype)])


def small_product(
    x: Activation, weight: Weight, config: TileConfig, halves: int = 1
) -> tuple[mx.array, Weight, mx.array]:
    """A probe's operands and their float32 product, with whole and partial tiles in two bands of the walk.

    The depth leaves the same remainder as X's, because that decides whether MPP takes its edge-tested path.
    """
    tile_m, tile_n, tile_k = config.tile
    unit = math.lcm(tile_k, weight.group_size if isinstance(weight, QuantizedWeight) else 1)
    depth = 2 * unit + x.shape[1] % unit
    small_x = noise((max(config.walk, 1) * tile_m + 21, depth), x.dtype, seed=0)
    dense = noise((halves * (tile_n + 19), depth), x.dtype, seed=1)
    small: Weight = dense
    if isinstance(weight, QuantizedWeight):
        small = QuantizedWeight.of(dense, weight.bits, weight.group_size)
        scales, biases = small.scales.astype(mx.float32), small.biases.astype(mx.float32)
        dense = (
            QuantizedWeight(small.packed, scales, biases, small.bits, small.group_size)
            .decode()
            .astype(x.dtype)
        )
    # On the CPU, because an M5 rounds float32 operands to TF32.
    return small_x, small, mx.matmul(small_x.astype(mx.float32), dense.astype(mx.float32).T, stream=mx.cpu)


def launch_arguments(x: Activation, n: int, config: TileConfig) -> dict[str, Any]:
    """What MLX needs to launch one of the matmul kernels for an output of `n` columns."""
    threads = _SIMD_WIDTH * config.simdgroups
    sizes = zip(("TILE_M", "TILE_N", "TILE_K"), config.tile, strict=True)
    return {
        "template": [("T", x.dtype), *sizes, ("SIMDGROUPS", config.simdgroups), ("WALK", config.walk)],
        "grid": (_tiles(x.shape[0], n, config) * threads, 1, 1),
        "threadgroup": (threads, 1, 1),
        "output_shapes": [(x.shape[0], n)],
        "output_dtypes": [x.dtype],
    }


def decoder(weight: Weight, for_probe: bool = False) -> Callable[[Any], mx.array]:
    """The function that gives the dense form of weights like this one."""
    if not isinstance(weight, QuantizedWeight):
        return lambda dense: dense
    launch = fixed_launch(prefilled(_decode_kernel()) if for_probe else _decode_kernel(), **_decoding(weight))
    return lambda stored: launch(stored.packed, stored.scales, stored.biases)[0]


def stepped(
    shapes: Sequence[tuple[int, int, int]], steps: Sequence[int], depth: int
) -> Sequence[tuple[tuple[int, int, int], int]]:
    dividing = [step for step in steps if depth % step == 0] or steps[:2]
    return [((m, n, step), simdgroups) for m, n, simdgroups in shapes for step in dividing]


def _unsupported_operands(x: Activation, weight: Weight) -> str | None:
    if isinstance(x, Int8Activation) or isinstance(weight, Int8Weight):
        return "int8 operands need mpp_int8"
    if isinstance(weight, QuantizedWeight) and weight.bits not in BITS:
        return f"the Metal kernels decode 8 and 4 bits, not {weight.bits}"
    stored = weight.scales if isinstance(weight, QuantizedWeight) else weight
    if x.ndim != 2 or stored.ndim != 2 or x.shape[1] != shape_of(weight)[1]:
        return "the operands are not [M, K] and [N, K]"
    if x.dtype not in DTYPES:
        return f"the Metal kernels do not take {x.dtype}"
    if stored.dtype != x.dtype:
        return "the input and the weight differ in dtype"
    if min(x.shape[0], stored.shape[0]) * x.shape[1] < MIN_ELEMENTS:
        return f"an operand has fewer than {MIN_ELEMENTS} elements"
    return None


def _unsupported_config(kernel: str, config: TileConfig) -> str | None:
    tile_m, tile_n, tile_k = config.tile
    threads = _SIMD_WIDTH * config.simdgroups
    if kernel not in _FILES:
        raise ValueError(f"there is no Metal matmul kernel {kernel!r}; choose from {', '.join(_FILES)}")
    if min(config.tile) < 1 or config.walk < 0:
        return "the tile must be positive, and the walk must not be negative"
    if not 0 < threads <= _MAX_THREADS:
        return f"a threadgroup has 1 to {_MAX_THREADS // _SIMD_WIDTH} simdgroups"
    if kernel == "mpp_pieces" and (
        tile_m % _PIECE or tile_n % _PIECE or tile_m * tile_n != config.simdgroups * _PIECE**2
    ):
        return f"the tile does not divide into one {_PIECE} x {_PIECE} piece for each simdgroup"
    if kernel != "simdgroup":
        if tile_m % 16 or tile_n % 16 or tile_k % 32:
            return "MPP needs a tile M and N that are multiples of 16, and a tile K that is a multiple of 32"
        return None
    # These follow the constants at the top of simdgroup.metal's body.
    if config.simdgroups % 2 or tile_m % (4 * config.simdgroups) or tile_n % 16 or tile_k % 8:
        return "the tile does not divide into 8 x 8 matrices among simdgroups that stand two abreast"
    if tile_m * tile_k % (4 * threads) or tile_n * tile_k % (4 * threads):
        return "the tile's operands do not divide evenly among the threads that load them"
    if 4 * max((tile_m + tile_n) * (tile_k + 4), 4 * config.simdgroups * tile_n) > _THREADGROUP_BYTES:
        return f"the tile needs more than {_THREADGROUP_BYTES // 1024} KiB of threadgroup memory"
    return None


def _bind(
    multiply: KernelFunction,
    dense: Callable[[Weight], mx.array],
    x: Activation,
    weight: Weight,
    config: TileConfig,
) -> Product:
    launch = fixed_launch(multiply, **launch_arguments(x, shape_of(weight)[0], config))
    return lambda left, right: launch(left, dense(right))[0]


def _decoding(weight: QuantizedWeight) -> dict[str, object]:
    n, depth = shape_of(weight)
    return {
        "template": [
            ("T", weight.scales.dtype),
            ("BITS", weight.bits),
            ("GROUP_SIZE", weight.group_size),
            ("COUNT", _DECODED_PER_THREAD),
        ],
        "grid": (n * depth // _DECODED_PER_THREAD, 1, 1),
        "threadgroup": (_DECODE_THREADS, 1, 1),
        "output_shapes": [(n, depth)],
        "output_dtypes": [weight.scales.dtype],
    }


def _tiles(m: int, n: int, config: TileConfig) -> int:
    return ceil_div(m, config.tile[0]) * ceil_div(n, config.tile[1])


def matmul_kernel(kernel: str, inputs: Sequence[str] = ("x", "w")) -> KernelFunction:
    sources = [read_source(Path(__file__).with_name(f"{name}.metal")) for name in _FILES[kernel]]
    header = Path(__file__).with_name("tile.metal").read_text(encoding="utf-8")
    header += "".join(source.header for source in sources)
    return cast(
        KernelFunction,
        mx.fast.metal_kernel(f"qsabench_{kernel}", list(inputs), ["y"], sources[-1].body, header),
    )


def _decode_kernel() -> KernelFunction:
    source = read_source(Path(__file__).with_name("decode.metal"))
    inputs = ["words", "scales", "biases"]
    return cast(
        KernelFunction, mx.fast.metal_kernel("qsabench_decode", inputs, ["w"], source.body, source.header)
    )


def _mpp_kernel(name: str) -> TiledKernel:
    return TiledKernel(
        backend="metal",
        name=name,
        label=f"Metal kernel {name}",
        configurations=lambda depth, bits: configurations(depth)[name],
        unsupported=lambda x, weight, config: mpp_unavailable() or unsupported(name, x, weight, config),
        probe=partial(probe, name),
        bind=partial(bind, name),
    )


MPP, MPP_PIECES = _mpp_kernel("mpp"), _mpp_kernel("mpp_pieces")
SIMDGROUP = TiledKernel(
    backend="metal",
    name="simdgroup",
    label="Metal kernel simdgroup",
    configurations=lambda depth, bits: configurations(depth)["simdgroup"],
    # A machine that is no Mac can still list the Metal grid, and is shown that of a Mac with MPP.
    superseded=lambda: not (mx.metal.is_available() and mpp_unavailable()),
    unsupported=partial(unsupported, "simdgroup"),
    probe=partial(probe, "simdgroup"),
    bind=partial(bind, "simdgroup"),
)
KERNELS = (MPP, MPP_PIECES, SIMDGROUP)
