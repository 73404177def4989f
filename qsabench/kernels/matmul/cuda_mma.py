"""Launching mma.cu, the product of quantised weights and few rows."""

from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels import nvrtc
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.cuda_plan import ARCHITECTURE, SHARED_BYTES, OperandFormat, epilogue_macros
from qsabench.kernels.matmul.plain import Epilogue, Extras

# What a warp takes of K in one step.
TILE_K = 128


def unsupported_tile(config: TileConfig) -> str | None:
    tile_m, tile_n, tile_k = config.tile
    if tile_m not in range(8, 65, 8) or tile_n not in range(16, 65, 16) or tile_k != TILE_K:
        return f"the tile's M must be a multiple of 8 and its N of 16, both up to 64, and its K {TILE_K}"
    if not 0 < config.simdgroups <= 32 or _shared_bytes(config) > SHARED_BYTES:
        return f"the sums of {config.simdgroups} simdgroups do not fit in one block"
    return None


def bind(
    storage: OperandFormat, config: TileConfig, epilogue: Epilogue, extras: Extras, m: int, n: int, k: int
) -> Callable[..., mx.array]:
    """A function of the kernel's input arrays, in the order of its parameters. W is [n, k]."""
    tile_m, tile_n, _ = config.tile
    threads, blocks = 32 * config.simdgroups, ceil_div(m, tile_m) * ceil_div(n, tile_n)
    macros = storage.macros() | epilogue_macros(epilogue, extras)
    macros |= {"TILE_M": tile_m, "TILE_N": tile_n, "WARPS": config.simdgroups}
    files = [Path(__file__).with_name(name) for name in ("numbers.cuh", "epilogue.cuh", "mma.cu")]
    launch = nvrtc.launcher(
        nvrtc.Program.of(files, macros | {"SHARED_BYTES": _shared_bytes(config)}),
        ARCHITECTURE,
        output_shapes=[(m, n // epilogue.halves)],
        output_dtypes=[storage.dtype],
        scalars=[m, n // epilogue.halves, k, extras.gates],
        grid=(blocks * threads, 1, 1),
        threadgroup=(threads, 1, 1),
        shared_memory=_shared_bytes(config),
        ensure_row_contiguous=True,
    )
    return lambda *operands: launch(inputs=operands)[0]


def _shared_bytes(config: TileConfig) -> int:
    tile_m, tile_n, _ = config.tile
    return 4 * config.simdgroups * tile_m * (tile_n + 4)
