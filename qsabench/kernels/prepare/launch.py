"""What the preparation kernels share: their arguments, their probe, and on a GPU the division of the work.

A thread owns two vectors of one token's head, chosen so that it holds both halves of every RoPE pair,
and repeats that for a few neighbouring heads, which share the token's cosines and sines. The `LANES`
threads of one head are neighbours in a warp or simdgroup, and add up the norm by shuffles.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from qsabench.base.counting import ceil_div
from qsabench.base.errors import InputError
from qsabench.capture.preparation import OPERANDS, Preparation, Rope, head_major, prepare
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.probe import check, noise
from qsabench.kernels.source import fixed_launch, float_bits
from qsabench.machine.backend import active_backend

INPUT_NAMES = ["q", "k", "v", "q_norm", "k_norm", "cos_table", "sin_table"]
OUTPUT_NAMES = ["q_out", "k_out", "v_out"]
DTYPES = (mx.bfloat16, mx.float16, mx.float32)

THREADS = 128
HEADS_PER_THREAD = 2
WARP = 32
VECTOR_BYTES = 16
# Odd, so that the last group of tokens is partly empty whatever the head width.
_PROBE_TOKENS = 19

Operands = Mapping[str, mx.array]


class Fused(Protocol):
    """Prepares operands like those that it was bound to.

    `constants` brings other norm weights and tables, of the same shapes and dtypes as the bound ones.
    """

    def __call__(self, given: Operands, constants: Preparation | None = None, /) -> dict[str, mx.array]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class PrepareKernel(Kernel[[Operands, Preparation], Fused]):
    """A kernel of the preparation. The outputs of `bind_token_major` keep the operands' order in memory."""

    bind_token_major: Callable[[Operands, Preparation], Fused] | None = None


def unsupported(operands: Operands, preparation: Preparation) -> str | None:
    """Why the GPU kernels cannot prepare these operands, if they cannot."""
    if next(iter(operands.values())).shape[2] % 2:
        return "the head width is odd"
    if "v" in operands and "v" in preparation.norms:
        return "the kernel has no norm for v"
    return unsupported_operands(operands, preparation)


def unsupported_operands(operands: Operands, preparation: Preparation) -> str | None:
    """Why no kernel can prepare these operands, if none can."""
    first, *others = operands.values()
    if first.dtype not in DTYPES:
        return f"the kernel does not take {first.dtype}"
    if any(x.dtype != first.dtype or x.shape[::2] != first.shape[::2] for x in others):
        return "the operands differ in dtype, token count or head width"
    (tokens, _, width), rope = first.shape, preparation.rope
    if not all(x.size for x in operands.values()):
        return "an operand is empty"
    if any((x.shape, x.dtype) != ((width,), first.dtype) for x in preparation.norms.values()):
        return "a norm's weight differs from a head in width or dtype"
    if rope and (rope.cos.shape != rope.sin.shape or rope.cos.shape[0] < tokens or rope.width > width):
        return "RoPE's tables do not fit the operands"
    return None


def table_dtype(rope: Rope, dtype: mx.Dtype) -> mx.Dtype:
    """What MLX's own operations round RoPE's tables to, for operands of `dtype`."""
    if not rope.angles:
        return rope.dtype
    return dtype if active_backend() == "cpu" else mx.float32


def plain(operands: Operands, preparation: Preparation) -> dict[str, mx.array]:
    """What the kernels compute, in MLX's operations: token i turns by row i of the tables.

    `rope.angles` will not do for that, since the tables may have been cut since they were made from it.
    """
    prepared = {}
    for name, x in operands.items():
        if rope := preparation.rope:
            cos, sin = rope.cos[: len(x)], rope.sin[: len(x)]
            rope = Rope(cos, sin, rope.interleaved, dtype=table_dtype(rope, x.dtype))
        prepared[name] = prepare(name, x, replace(preparation, rope=rope))
    return prepared


def check_tables(operands: Operands, rope: Rope | None) -> None:
    """Refuse tables that are too short, of which MLX would repeat a single row."""
    if rope and len(rope.cos) < (tokens := max(map(len, operands.values()))):
        raise InputError(f"RoPE's tables need a row for each of {tokens:,} tokens, not {len(rope.cos):,}.")


def probe(
    fuse: Callable[[Operands, Preparation], Fused], operands: Operands, preparation: Preparation
) -> str | None:
    """Why `fuse` fails on a few tokens of operands like these, if it does. It should prefill its outputs."""
    tokens = min(next(iter(operands.values())).shape[0], _PROBE_TOKENS)
    few = {
        name: noise((tokens, *x.shape[1:]), x.dtype, seed) for seed, (name, x) in enumerate(operands.items())
    }

    def run() -> list[mx.array]:
        outputs = fuse(few, preparation)(few)
        return [outputs[name] for name in few]

    return check(run, list(plain(few, preparation).values()))


def step_constants(preparation: Preparation, dtype: mx.Dtype, width: int) -> dict[str, Any]:
    """The constants with which a GPU kernel norms and rotates heads of this dtype and width."""
    rope = preparation.rope
    rotated = rope.width if rope else 0
    return {
        "T": dtype,
        "WIDTH": width,
        "ROTATED": rotated,
        "INTERLEAVED": bool(rope and rope.interleaved),
        "Q_NORM": "q" in preparation.norms,
        "K_NORM": "k" in preparation.norms,
        "EPS_BITS": float_bits(preparation.eps),
        "VECTOR": math.gcd(VECTOR_BYTES // dtype.size, rotated // 2, (width - rotated) // 2),
    }


def constant_arrays(preparation: Preparation, dtype: mx.Dtype) -> list[mx.array]:
    """A GPU kernel's last inputs: the weights of both norms, and both of RoPE's tables."""
    # The signature is fixed, so an argument that a launch never reads still needs an array. It has eight
    # elements because MLX passes anything smaller to Metal in the constant address space.
    rope, norms = preparation.rope, preparation.norms
    tables = (rope.cos, rope.sin) if rope else 2 * [_unused((1, 8), mx.float32)]
    weights = [norms[name] if name in norms else _unused((8,), dtype) for name in ("q", "k")]
    return [*weights, *(table.astype(mx.float32) for table in tables)]


@cache
def _unused(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Zeros that cost no launch, unlike those of `mx.zeros`."""
    return mx.array(np.zeros(shape), dtype)


def bind(
    kernel: Callable[..., Any], operands: Operands, preparation: Preparation, token_major: bool = False
) -> Fused:
    """Fix a kernel's launch for operands of these names, shapes and dtype.

    The function returned maps each [tokens, heads, width] operand to a contiguous
    [1, heads, tokens, width] array, all in one launch. With `token_major` it is a view of an array that is
    shaped like the operand, which only the CUDA kernel can write.
    """
    lead = next(iter(operands))
    tokens, _, width = operands[lead].shape
    dtype = operands[lead].dtype
    heads = [operands[name].shape[1] if name in operands else 0 for name in OPERANDS]

    steps = step_constants(preparation, dtype, width)
    lanes = min(WARP, 1 << (width // (2 * steps["VECTOR"]) - 1).bit_length())
    head_groups = sum(ceil_div(count, HEADS_PER_THREAD) for count in heads)
    token_groups = ceil_div(tokens, THREADS // lanes)

    bound = constant_arrays(preparation, dtype)
    mx.eval(bound)
    shapes = [(tokens, count, width) if token_major else (1, count, tokens, width) for count in heads]
    arguments = {
        "template": [
            *steps.items(),
            ("Q_HEADS", heads[0]),
            ("K_HEADS", heads[1]),
            ("V_HEADS", heads[2]),
            ("LANES", lanes),
            ("THREADS", THREADS),
            ("HEADS_PER_THREAD", HEADS_PER_THREAD),
            ("TOKEN_MAJOR", token_major),
        ],
        "grid": (head_groups * token_groups * THREADS, 1, 1),
        "threadgroup": (THREADS, 1, 1),
        "output_shapes": [shape if math.prod(shape) else (1,) for shape in shapes],
        "output_dtypes": [dtype] * len(OPERANDS),
    }
    launch = fixed_launch(kernel, **arguments)

    def fused(given: Operands, constants: Preparation | None = None, /) -> dict[str, mx.array]:
        # The kernel reads the token count from q's shape, so a real operand stands in for an absent one.
        inputs = [given.get(name, given[lead]) for name in OPERANDS]
        outputs = launch(*inputs, *(constant_arrays(constants, dtype) if constants else bound))
        named = zip(OPERANDS, outputs, strict=True)
        return {name: head_major(y) if token_major else y for name, y in named if name in given}

    return fused
