"""8-bit attention on NVIDIA Hopper GPUs, in three launches: survey.cu, quantise.cu and attend.cu."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.capture.preparation import Preparation
from qsabench.kernels import cuda_device, nvrtc
from qsabench.kernels.attention.plain import KEY_GROUP, KEY_TILE
from qsabench.kernels.matmul import cuda_plan
from qsabench.kernels.prepare import launch as prepare
from qsabench.kernels.source import ceil_div, fixed_launch, float_bits, read_source

Attend = Callable[[mx.array, mx.array, mx.array, Preparation], mx.array]
Launch = Callable[..., list[mx.array]]

WIDTHS = (64, 128)
# The groups of four warps in a block of attend.cu, with 64 queries each, and the tiles that it holds.
GROUPS, STAGES = 3, 4
BLOCK_QUERIES = 64 * GROUPS
# As in operands.cuh.
HEADS_PER_BLOCK, RANGE_PARTS = 2, 8

_FOLDER = Path(__file__).parent
_CONSTANTS = ("q_norm", "k_norm", "cos_table", "sin_table")
_SLOT_BYTES = 32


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
    survey, quantise = _bind_quantising(q, k, preparation, scale)
    attend = _bind_attend(q, k, causal)

    def run(q: mx.array, k: mx.array, v: mx.array, preparation: Preparation) -> mx.array:
        constants = prepare.constant_arrays(preparation, q.dtype)
        return attend(inputs=quantise(q, k, v, *constants, *survey(k, v, *constants)))[0]

    return run


def _bind_quantising(q: mx.array, k: mx.array, preparation: Preparation, scale: float) -> list[Launch]:
    """The launches of survey.cu and quantise.cu. The second gives the operands that codes.cuh describes."""
    (batch, queries, heads, width), (_, keys, key_heads, _) = q.shape, k.shape
    template = [
        *prepare.step_constants(preparation, q.dtype, width).items(),
        ("Q_HEADS", heads),
        ("K_HEADS", key_heads),
        ("Q_BLOCK", BLOCK_QUERIES),
        ("SCALE_BITS", float_bits(scale)),
    ]
    rows, tiles = ceil_div(queries, BLOCK_QUERIES) * BLOCK_QUERIES, ceil_div(keys, KEY_TILE)
    pairs, key_pairs = ceil_div(heads, HEADS_PER_BLOCK), ceil_div(key_heads, HEADS_PER_BLOCK)

    def launch(
        name: str, inputs: Sequence[str], outputs: Mapping[str, tuple[int, ...]], blocks: int
    ) -> Launch:
        return fixed_launch(
            _kernel(name, tuple(inputs), tuple(outputs)),
            template=template,
            grid=(batch * blocks * 2 * width, 1, 1),
            threadgroup=(2 * width, 1, 1),
            output_shapes=[(batch, *shape) for shape in outputs.values()],
            output_dtypes=[mx.uint8 if output in ("q_codes", "tiles") else mx.float32 for output in outputs],
        )

    surveyed = {"centres": (key_heads, width), "ranges": (key_heads, RANGE_PARTS, width, 2)}
    quantised = {
        "q_codes": (heads, rows, width),
        "q_scales": (heads, rows),
        "tiles": (key_heads, tiles, 2, KEY_TILE * width),
        "k_scales": (key_heads, tiles, KEY_TILE // KEY_GROUP),
        "v_grid": (key_heads, width, 2),
    }
    blocks = tiles * key_heads + (tiles * KEY_TILE * key_pairs + rows * pairs) // KEY_GROUP
    return [
        launch("survey", ["k", "v", *_CONSTANTS], surveyed, key_pairs + key_heads * RANGE_PARTS),
        launch("quantise", ["q", "k", "v", *_CONSTANTS, *surveyed], quantised, blocks),
    ]


def _bind_attend(q: mx.array, k: mx.array, causal: bool) -> Launch:
    (batch, queries, heads, width), (_, keys, key_heads, _) = q.shape, k.shape
    shared_bytes = STAGES * (2 * KEY_TILE * width + _SLOT_BYTES) + BLOCK_QUERIES * (width + 4)
    registers, loader_registers = cuda_plan.REGISTERS[4 * GROUPS]
    storage = cuda_plan.OperandFormat(q.dtype)
    # The matmul's headers need its macros to compile, although its products are not used here.
    macros = storage.macros() | cuda_plan.wgmma_macros(storage, 8)
    macros |= {
        "WIDTH": width,
        "CAUSAL": causal,
        "GROUPS": GROUPS,
        "STAGES": STAGES,
        "SHARED_BYTES": shared_bytes,
        "REGISTERS": registers,
        "LOADER_REGISTERS": loader_registers,
    }
    files = ["../matmul/numbers.cuh", "../matmul/hopper.cuh", "codes.cuh", "products.cuh", "attend.cu"]
    threads = 128 * GROUPS + 128
    return nvrtc.launcher(
        nvrtc.Program.of([_FOLDER / name for name in files], macros),
        cuda_plan.ARCHITECTURE,
        output_shapes=[q.shape],
        output_dtypes=[q.dtype],
        scalars=[queries, keys, heads, heads // key_heads],
        grid=(batch * heads * ceil_div(queries, BLOCK_QUERIES) * threads, 1, 1),
        threadgroup=(threads, 1, 1),
        shared_memory=shared_bytes,
        ensure_row_contiguous=True,
    )


@cache
def _kernel(name: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    source = read_source(_FOLDER / f"{name}.cu")
    headers = [read_source(_FOLDER / "../prepare/prepare.cu").header]
    headers += [(_FOLDER / header).read_text(encoding="utf-8") for header in ("codes.cuh", "operands.cuh")]
    header = "\n".join([*headers, source.header])
    return mx.fast.cuda_kernel(
        f"qsabench_{name}", inputs, outputs, source.body, header, ensure_row_contiguous=False
    )
