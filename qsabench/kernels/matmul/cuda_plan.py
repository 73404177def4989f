"""How a tile configuration fits into one Hopper multiprocessor, and the program that follows from it."""

import itertools
import math
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import NO_EXTRAS, Epilogue, Extras
from qsabench.kernels.nvrtc import Program

ARCHITECTURE = "sm_90a"
PTX_TYPES = {mx.bfloat16: "bf16", mx.float16: "f16"}
DENSE_BITS = 16

# In 16-bit elements, or pairs of int8.
TILE_K = 64
# The rows of W that a warp gives to one wgmma.
SLAB_ROWS = 16
SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 16
MOST_STAGES = 8
# The steps whose scales and biases are loaded together.
SPAN = 8
# A finished tile of Y leaves through shared memory, a chunk of rows at a time. A chunk shorter than this
# costs more time than the extra stage that it makes room for would save.
SHORT_CHUNK = 32
# The multiply-adds that a multiprocessor does in one cycle.
PRODUCTS_PER_CYCLE = 2048
# The stages in flight should hold this many cycles of work, so that a slow load stalls nothing.
LOAD_CYCLES = 2600

# For each count of multiplying warps: the registers of one of their threads, and of a loading thread.
REGISTERS = {4: (240, 24), 8: (240, 24), 12: (160, 24)}
# wgmma's own limit, or less where one instruction would need more registers than a thread starts with.
TALLEST_TILE = {4: 256, 8: 256, 12: 192}
# What a multiplying thread needs beside its sums and its held chunks, found from the compiler's spills.
DENSE_WORKING_REGISTERS = 28
FUSED_WORKING_REGISTERS = 54
# What adding a residual needs besides, and the most that can then be held.
RESIDUAL_REGISTERS, HELD_BESIDE_RESIDUAL = 16, 48


@dataclass(frozen=True)
class OperandFormat:
    """How the operands are stored. `bits` is `DENSE_BITS` for weights that need no decoding.

    With `int8`, both operands are int8, and `dtype` is the product's.
    """

    dtype: mx.Dtype
    bits: int = DENSE_BITS
    group_size: int = TILE_K
    int8: bool = False

    @property
    def tile_k(self) -> int:
        return 2 * TILE_K if self.int8 else TILE_K

    @property
    def quantized(self) -> bool:
        return self.bits != DENSE_BITS

    def macros(self) -> dict[str, str | int]:
        return {
            "TYPE": f'"{PTX_TYPES[self.dtype]}"',
            "BFLOAT": self.dtype == mx.bfloat16,
            "BITS": self.bits,
            "GROUP": self.group_size,
        }


@dataclass(frozen=True)
class TilePlan:
    """The compile-time constants of wgmma.cu, which explains them. Shapes and the walk are run-time."""

    storage: OperandFormat
    tile_m: int
    tile_n: int
    warps: int
    stages: int
    chunk: int
    held: int
    shared_bytes: int
    epilogue: Epilogue
    extras: Extras

    @property
    def threads(self) -> int:
        return 32 * self.warps + 128

    def program(self) -> Program:
        registers, loader_registers = REGISTERS[self.warps]
        macros = self.storage.macros() | {
            "TILE_M": self.tile_m,
            "TILE_N": self.tile_n,
            "WARPS": self.warps,
            "STAGES": self.stages,
            "SPAN": SPAN,
            "CHUNK": self.chunk,
            "HELD": self.held,
            "SHARED_BYTES": self.shared_bytes,
            "REGISTERS": registers,
            "LOADER_REGISTERS": loader_registers,
            "INT8": self.storage.int8,
        }
        macros |= epilogue_macros(self.epilogue, self.extras) | wgmma_macros(self.storage, self.tile_m)
        names = ("numbers.cuh", "epilogue.cuh", "hopper.cuh", "wgmma.cu")
        return Program.of([Path(__file__).with_name(name) for name in names], macros)


def unsupported_tile(
    config: TileConfig, storage: OperandFormat, epilogue: Epilogue = Epilogue.NONE
) -> str | None:
    """Why the kernel cannot be built with this configuration, if it cannot."""
    tile_m, tile_n, tile_k = config.tile
    warps = config.simdgroups
    if tile_k != storage.tile_k:
        return f"the tile's K must be {storage.tile_k}"
    if warps not in REGISTERS:
        return f"simdgroups must be one of {', '.join(map(str, REGISTERS))}"
    # A box of the copy engine has at most 256 rows.
    widths = [SLAB_ROWS * warps * slabs for slabs in ([1] if storage.quantized or warps > 8 else [1, 2])]
    if tile_n not in widths:
        return f"with {warps} simdgroups the tile's N must be {' or '.join(map(str, widths))}"
    if epilogue is Epilogue.SWIGLU and not storage.quantized and tile_n != 2 * SLAB_ROWS * warps:
        return f"with dense weights, SwiGLU needs a tile N of {2 * SLAB_ROWS} times the simdgroups"
    step = 16 if storage.int8 else 8
    if tile_m % step or not 0 < tile_m <= TALLEST_TILE[warps]:
        return (
            f"with {warps} simdgroups the tile's M must be a multiple of {step}, up to {TALLEST_TILE[warps]}"
        )
    if _spare_registers(config, storage, epilogue) < 0:
        return f"the tile's sums do not fit in the registers of {warps} simdgroups"
    if config.walk < 0:
        return "the walk must not be negative"
    return None


def plan(
    config: TileConfig, storage: OperandFormat, epilogue: Epilogue = Epilogue.NONE, extras: Extras = NO_EXTRAS
) -> TilePlan:
    """Divide shared memory between the stages that hold operands and the chunk that holds results.

    First come enough stages to hide a load. The chunk is then as tall as fits, and the rest is more stages.
    """
    tile_m, tile_n, _ = config.tile
    stage_bytes = TILE_K * (tile_n * storage.bits // 8 + tile_m * 2) + BARRIER_BYTES
    y_columns = tile_n // epilogue.halves
    y_row_bytes = 2 * y_columns
    fixed_bytes = _note_bytes(config, storage, extras) + _span_bytes(config, storage)

    def stages_beside(chunk: int) -> int:
        return min(MOST_STAGES, (SHARED_BYTES - fixed_bytes - chunk * y_row_bytes) // stage_bytes)

    step_cycles = tile_m * tile_n * TILE_K / PRODUCTS_PER_CYCLE
    enough = min(1 + math.ceil(LOAD_CYCLES / step_cycles), stages_beside(SHORT_CHUNK))
    # A register holds two of Y's elements.
    holdable_rows = _spare_registers(config, storage, epilogue) * 2 * 32 * config.simdgroups // y_columns
    chunks = (8 * math.ceil(tile_m / 8 / count) for count in itertools.count(2))
    # Adding the residual stalls a warp, which is hidden only for a chunk that is held.
    tallest = holdable_rows if epilogue is Epilogue.RESIDUAL and holdable_rows >= SHORT_CHUNK else tile_m
    chunk = next(chunk for chunk in chunks if stages_beside(chunk) >= enough and chunk <= tallest)
    stages = stages_beside(chunk)

    held = math.ceil(tile_m / chunk) if holdable_rows >= tile_m else holdable_rows // chunk
    shared_bytes = stages * stage_bytes + chunk * y_row_bytes + fixed_bytes
    return TilePlan(
        storage, tile_m, tile_n, config.simdgroups, stages, chunk, held, shared_bytes, epilogue, extras
    )


def _note_bytes(config: TileConfig, storage: OperandFormat, extras: Extras) -> int:
    tile_m, tile_n, _ = config.tile
    words = tile_m + tile_n if storage.int8 else 0
    if extras.bias:
        words += tile_n
    if extras.gates:
        words += 2 * tile_m
    return 4 * words + BARRIER_BYTES if words else 0


def _span_bytes(config: TileConfig, storage: OperandFormat) -> int:
    """Two spans with their barriers. Each has scales and biases, with a word to spare in each row."""
    row_bytes = 2 * SPAN * TILE_K // storage.group_size + 4
    return 2 * (2 * config.tile[1] * row_bytes + BARRIER_BYTES) if storage.quantized else 0


def _spare_registers(config: TileConfig, storage: OperandFormat, epilogue: Epilogue) -> int:
    working = FUSED_WORKING_REGISTERS if storage.quantized else DENSE_WORKING_REGISTERS
    sums = config.tile[0] * config.tile[1] // (32 * config.simdgroups)
    spare = REGISTERS[config.simdgroups][0] - working - sums
    return min(spare - RESIDUAL_REGISTERS, HELD_BESIDE_RESIDUAL) if epilogue is Epilogue.RESIDUAL else spare


def epilogue_macros(epilogue: Epilogue, extras: Extras) -> dict[str, str | int]:
    return {
        "SWIGLU": epilogue is Epilogue.SWIGLU,
        "RESIDUAL": epilogue is Epilogue.RESIDUAL,
        "BIAS": extras.bias,
        "VALUE_FIRST": extras.value_first,
        "INDEXED": extras.gates > 0,
    }


def wgmma_macros(storage: OperandFormat, width: int) -> dict[str, str]:
    sums = range(width // 2)
    kind = PTX_TYPES[storage.dtype]
    form, constraint = ("k32.s32.s8.s8", "+r") if storage.int8 else (f"k16.f32.{kind}.{kind}", "+f")
    registers = ", ".join(f"%{i}" for i in sums)
    return {
        "WGMMA": f'"wgmma.mma_async.sync.aligned.m64n{width}{form} {{{registers}}}"',
        "SUMS(sums)": ", ".join(f'"{constraint}"(sums[{i}])' for i in sums),
        **{f"INPUT_{i}": f'"%{len(sums) + i}"' for i in range(6)},
    }
