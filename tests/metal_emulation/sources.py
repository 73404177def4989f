"""Writes the kernels' generated sources for Apple's compiler: python -m tests.metal_emulation.sources FOLDER

Compile them with MLX's include folder on the search path. The files named mpp* need Metal 4.
"""

import re
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import mlx.core as mx

from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul import metal, metal_linear
from qsabench.kernels.matmul.plain import Epilogue, Extras
from qsabench.kernels.norm import metal as norm
from qsabench.kernels.silu_mul_fp8 import metal as silu
from qsabench.kernels.silu_mul_fp8.config import DEFAULT, SiluConfig
from tests.metal_emulation.cases import Prepared, Product
from tests.metal_emulation.emulator import exported
from tests.metal_emulation.qsa_cases import Attended, Rotated, Scored, Top

PREAMBLE = '#include "mlx/backend/metal/kernels/utils.h"\n'
# MLX adds the template arguments to a kernel's name, and the first is a type or a number.
KERNEL_NAME = re.compile(r"custom_kernel_qsabench_([a-z0-9_]+?)_+(?:b?float|u?int|\d)")


def calls():
    """Every configuration, and every dtype, address space and decoder at least once."""
    for kernel, configs in metal.configurations(14336).items():
        products = [Product(kernel, config, (8, 8, 64)) for config in configs]
        yield from products
        yield from (
            replace(products[0], dtype=dtype, bits=bits) for dtype in metal.DTYPES for bits in metal.BITS
        )
    for dtype in metal.DTYPES:
        yield Prepared(dtype=dtype)
        yield partial(_norm, dtype)
        yield from (partial(_layer, epilogue, dtype, int8) for epilogue in Epilogue for int8 in (False, True))
        yield Prepared("kv", rotated=0, norms="", dtype=dtype)
        yield Prepared(tokens=1, heads=(4, 1), width=2, rotated=2, interleaved=True, dtype=dtype)
        yield from (Rotated(dtype=dtype), Rotated(ratio=4, promoted=True, dtype=dtype))
        yield Rotated(rows=1, heads=1, width=4, rotated=2, dtype=dtype)
        yield from (Scored(rows=rows, width=128, tf32=True, dtype=dtype) for rows in (1, 8))
        yield Attended(heads=(24, 2), width=256, topk=24, pos=130, dtype=dtype)
        yield Attended(rows=1, width=40, topk=2, dtype=dtype)
    yield from (Top(topk=512), Top(rows=1, blocks=5))
    for config in (DEFAULT, SiluConfig((2, 8), (True,), ((1, 0),))):
        yield from (partial(_silu, config, dtype) for dtype in (mx.bfloat16, mx.float16))


def _layer(epilogue, dtype, int8):
    """int8 also stands for the other division of the work, and for every extra."""
    x = mx.zeros((16, 16), dtype)
    given = (Int8Activation.of(x), Int8Weight.of(x)) if int8 else (x, x)
    plan = metal_linear.LayerPlan(epilogue, metal_linear.CONFIG, not int8, Extras(int8, int8, 2 * int8))
    return metal_linear.bind(plan, *given)(*given)


def _norm(dtype):
    x, index = mx.zeros((2, 1280), dtype), mx.array([0, 1])
    norm.KERNELS.norm.bind(x, x[0], x[0], x[0], 1e-5)(x, x[0], x[0], x[0])
    norm.KERNELS.norm_int8.bind(x, x[0], x, x, 1e-5, index=index)(x, x[0], x, x, index=index)
    norm.KERNELS.quantize.bind(x, 64)(x)


def _silu(config, dtype):
    x = mx.zeros((4, 64), dtype)
    return silu.bind(x, config)(x, 1.0)


@cache
def everything():
    return list(dict.fromkeys(source for call in calls() for source in exported(call)))


def write_sources(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for index, source in enumerate(everything()):
        kernel = KERNEL_NAME.match(source.name)[1]
        text = PREAMBLE + source.header + source.kernel
        (folder / f"{kernel}-{index}.metal").write_text(text, encoding="utf-8")


if __name__ == "__main__":
    mx.set_default_device(mx.cpu)
    write_sources(Path(sys.argv[1]))
