"""The plain version, tile by tile in a config's order, so that there is something to tune without a GPU."""

from functools import partial

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.silu_mul_fp8 import tiling
from qsabench.kernels.silu_mul_fp8.config import SiluConfig
from qsabench.kernels.silu_mul_fp8.plain import Scale, quantised, reciprocal

# Each tile adds a dozen operations to MLX's graph.
MOST_TILES = 2**15


def unsupported(x: mx.array, config: SiluConfig) -> str | None:
    if reason := tiling.unsupported(x, config):
        return reason
    if tiling.tile_count(config, *tiling.extent(x.shape)) > MOST_TILES:
        return f"the CPU version takes at most {MOST_TILES:,} tiles"
    return None


def bind(x: mx.array, config: SiluConfig) -> tiling.Bound:
    return partial(_run, config)


def _run(config: SiluConfig, x: mx.array, scale: Scale) -> mx.array:
    gate, up = mx.split(x.reshape(-1, x.shape[-1]), 2, axis=-1)
    codes = (_in_runs if config.flattened else _in_tiles)(config, gate, up, reciprocal(scale))
    return mx.contiguous(codes.reshape(*x.shape[:-1], -1))


def _in_runs(config: SiluConfig, gate: mx.array, up: mx.array, factor: mx.array) -> mx.array:
    order = config.loop_orders[0]
    gate, up = gate.transpose(*order), up.transpose(*order)
    cuts = list(range(config.area, gate.size, config.area))
    runs = zip(mx.split(gate.reshape(-1), cuts), mx.split(up.reshape(-1), cuts), strict=True)
    return mx.concatenate([quantised(*run, factor) for run in runs]).reshape(gate.shape).transpose(*order)


def _in_tiles(config: SiluConfig, gate: mx.array, up: mx.array, factor: mx.array) -> mx.array:
    (tokens, width), (rows, columns) = gate.shape, config.block_sizes
    codes = mx.zeros(gate.shape, mx.uint8)
    for index in range(tiling.tile_count(config, tokens, width)):
        token, column = tiling.corner(config, index, tokens, width)
        tile = slice(token, token + rows), slice(column, column + columns)
        codes[tile] = quantised(gate[tile], up[tile], factor)
    return codes


KERNEL = Kernel(backend="cpu", label="MLX operations, tile by tile", unsupported=unsupported, bind=bind)
