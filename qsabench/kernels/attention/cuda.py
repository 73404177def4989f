"""8-bit attention on Hopper GPUs, in four launches: survey.cu, quantise.cu, values.cu and attend.cu."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.capture.preparation import Preparation
from qsabench.kernels import cuda_device, nvrtc
from qsabench.kernels.attention.plain import KEY_GROUP, KEY_TILE
from qsabench.kernels.matmul import cuda_plan
from qsabench.kernels.prepare import launch as prepare
from qsabench.kernels.source import fixed_launch, float_bits, read_source

Attend = Callable[[mx.array, mx.array, mx.array, Preparation], mx.array]
Launch = Callable[..., list[mx.array]]

WIDTHS = (64, 128)
# The tiles that a block of attend.cu holds.
STAGES = 4
# As in codes.cuh and operands.cuh.
QUERY_BLOCK, HEADS_PER_BLOCK, RANGE_PARTS = 192, 2, 8

_FOLDER = Path(__file__).parent
_CONSTANTS = ("q_norm", "k_norm", "cos_table", "sin_table")
_TERMS_BYTES, _KEY_GROUP_BYTES = 16, 48
# For each width, the most blocks of quantise.cu that a multiprocessor holds without spilling registers.
_QUANTISE_BLOCKS = {64: 5, 128: 3}


def unsupported(
    q: mx.array, k: mx.array, v: mx.array, preparation: Preparation, scale: float, causal: bool
) -> str | None:
    """Why the kernels cannot take these [batch, tokens, heads, width] operands here, if they cannot."""
    if q.dtype not in cuda_plan.PTX_TYPES or not q.dtype == k.dtype == v.dtype:
        return "the kernel takes q, k and v all in bfloat16, or all in float16"
    if q.shape[3] not in WIDTHS or v.shape[3] != q.shape[3]:
        return "the kernel takes heads that are all 64 or all 128 wide"
    if scale <= 0:
        return "the kernel takes a positive scale"
    return (
        prepare.unsupported({"q": q[0]}, preparation)
        or prepare.unsupported({"k": k[0]}, preparation)
        or cuda_device.hopper_unavailable()
    )


def bind(
    q: mx.array, k: mx.array, v: mx.array, preparation: Preparation, scale: float, causal: bool
) -> Attend:
    """Fix the launches for operands like these, at any strides, and for a preparation of this form."""
    survey, quantise, values = _bind_quantising(q, k, preparation, scale, causal)
    attend = _bind_attend(q, k, causal)

    def run(q: mx.array, k: mx.array, v: mx.array, preparation: Preparation) -> mx.array:
        constants = prepare.constant_arrays(preparation, q.dtype)
        centrings, ranges = survey(q, k, v, *constants)
        q_blocks, k_codes, k_extras = quantise(q, k, *constants, centrings)
        return attend(inputs=[q_blocks, k_codes, *values(v, centrings, ranges, k_extras)])[0]

    return run


def _bind_quantising(
    q: mx.array, k: mx.array, preparation: Preparation, scale: float, causal: bool
) -> list[Launch]:
    """The launches before attend.cu. Their outputs are bytes, which codes.cuh and operands.cuh describe."""
    (batch, queries, heads, width), (_, keys, key_heads, _) = q.shape, k.shape
    template = [
        *prepare.step_constants(preparation, q.dtype, width).items(),
        ("Q_HEADS", heads),
        ("K_HEADS", key_heads),
        ("CAUSAL", causal),
        ("SCALE_BITS", float_bits(scale * math.log2(math.e))),
    ]
    blocks, tiles = ceil_div(queries, QUERY_BLOCK), ceil_div(keys, KEY_TILE)
    pairs, key_pairs = ceil_div(heads, HEADS_PER_BLOCK), ceil_div(key_heads, HEADS_PER_BLOCK)

    def launch(name: str, inputs: Sequence[str], outputs: Mapping[str, tuple[int, ...]], jobs: int) -> Launch:
        return fixed_launch(
            _kernel(name, tuple(inputs), tuple(outputs), width),
            template=template,
            grid=(batch * jobs * 2 * width, 1, 1),
            threadgroup=(2 * width, 1, 1),
            output_shapes=[(batch, *shape) for shape in outputs.values()],
            output_dtypes=[mx.uint8 for _ in outputs],
        )

    surveyed = {"centrings": (key_heads, 5 * width + 4, 4), "ranges": (key_heads, RANGE_PARTS, width, 8)}
    of_scores = {
        "q_blocks": (heads, blocks, _query_block_bytes(width)),
        "k_codes": (key_heads, tiles, KEY_TILE * width),
        "k_extras": (key_heads, tiles, KEY_TILE, 8),
    }
    of_values = {"v_tiles": (key_heads, tiles, _value_tile_bytes(width)), "v_grid": (key_heads, width, 8)}
    groups = (tiles * KEY_TILE * key_pairs + blocks * QUERY_BLOCK * pairs) // KEY_GROUP
    return [
        launch("survey", ["q", "k", "v", *_CONSTANTS], surveyed, key_heads * (1 + RANGE_PARTS)),
        launch("quantise", ["q", "k", *_CONSTANTS, "centrings"], of_scores, groups),
        launch("values", ["v", *surveyed, "k_extras"], of_values, key_heads * tiles),
    ]


def _bind_attend(q: mx.array, k: mx.array, causal: bool) -> Launch:
    (batch, queries, heads, width), (_, keys, key_heads, _) = q.shape, k.shape
    stage_bytes = _padded(KEY_TILE * width + _value_tile_bytes(width) + 16, 1024)
    shared_bytes = STAGES * stage_bytes + 2 * _padded(_query_block_bytes(width), 1024)
    threads = 2 * QUERY_BLOCK + 128
    registers, loader_registers = cuda_plan.REGISTERS[QUERY_BLOCK // 16]
    storage = cuda_plan.OperandFormat(q.dtype)
    # The matmul's headers need its macros to compile, although its products are not used here.
    macros = storage.macros() | cuda_plan.wgmma_macros(storage, 8)
    macros |= {
        "WIDTH": width,
        "CAUSAL": causal,
        "STAGES": STAGES,
        "SHARED_BYTES": shared_bytes,
        "REGISTERS": registers,
        "LOADER_REGISTERS": loader_registers,
    }
    blocks = jobs = batch * heads * ceil_div(queries, QUERY_BLOCK)
    # A block takes several jobs, to overlap their ends. But causal ones differ, so the GPU deals those out.
    if not causal and keys >= STAGES * KEY_TILE:
        blocks = min(jobs, cuda_device.multiprocessors())
    files = ["../matmul/numbers.cuh", "../matmul/hopper.cuh", "codes.cuh", "products.cuh", "attend.cu"]
    return nvrtc.launcher(
        nvrtc.Program.of([_FOLDER / name for name in files], macros),
        cuda_plan.ARCHITECTURE,
        output_shapes=[q.shape],
        output_dtypes=[q.dtype],
        scalars=[queries, keys, heads, heads // key_heads, jobs],
        grid=(blocks * threads, 1, 1),
        threadgroup=(threads, 1, 1),
        shared_memory=shared_bytes,
        ensure_row_contiguous=True,
    )


def _query_block_bytes(width: int) -> int:
    return QUERY_BLOCK * (width + _TERMS_BYTES + 4)


def _value_tile_bytes(width: int) -> int:
    return _padded(KEY_TILE * (width + _TERMS_BYTES) + KEY_TILE // KEY_GROUP * _KEY_GROUP_BYTES, 128)


def _padded(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@cache
def _kernel(name: str, inputs: tuple[str, ...], outputs: tuple[str, ...], width: int) -> Any:
    source = read_source(_FOLDER / f"{name}.cu")
    bounds = f"#define QUANTISE_BOUNDS {2 * width}, {_QUANTISE_BLOCKS[width]}"
    headers = [bounds, read_source(_FOLDER / "../prepare/prepare.cu").header]
    headers += [(_FOLDER / header).read_text(encoding="utf-8") for header in ("codes.cuh", "operands.cuh")]
    header = "\n".join([*headers, source.header])
    return mx.fast.cuda_kernel(
        f"qsabench_{name}", inputs, outputs, source.body, header, ensure_row_contiguous=False
    )
