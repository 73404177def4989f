"""SiLU, multiply and fp8 quantisation: eager MLX against `mx.compile` and one kernel."""

from functools import partial
from itertools import product
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.kernels.prepare.fused import compile_label
from qsabench.kernels.silu_mul_fp8 import kernel, plain
from qsabench.kernels.silu_mul_fp8.config import SiluConfig, space_fields

DTYPES = {"bfloat16": mx.bfloat16, "float16": mx.float16}
# The shapes of vLLM's table.
WIDTHS = (2048, 2880, 4096, 8192, 11008, 14336)
TOKENS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))
# The first block of `synthetic-h3`, which is far larger than any cache.
LARGE = (14336, 4181)


def _shapes(sizes: Any) -> list[dict[str, int]]:
    return [{"intermediate": width, "numtokens": tokens} for width, tokens in sizes]


def _to_show(backend: str) -> list[dict[str, int]]:
    if backend == "cpu":
        return _shapes(product((2048, 2880), (1, 8, 64)))
    return _shapes([*product((2048, 4096, 14336), (1, 64, 512)), LARGE])


def _to_tune(backend: str) -> list[dict[str, int]]:
    return _to_show(backend) if backend == "cpu" else _shapes(product(WIDTHS, TOKENS))


@qsabench.benchmark("silu-mul-fp8", cases=_to_show, tune_cases=_to_tune)
def silu_mul_fp8(
    backend: str, intermediate: int, numtokens: int, dtype: str = "bfloat16", scale: float = 0.5
) -> qsabench.Case:
    """Outputs are compared as counts of fp8 steps, so that an error of 1 is one code."""
    if dtype not in DTYPES:
        raise qsabench.InputError(f"dtype={dtype} is not available. Choose from: {', '.join(DTYPES)}.")
    for name, size in (("intermediate", intermediate), ("numtokens", numtokens)):
        if type(size) is not int or size < 1:
            raise qsabench.InputError(f"{name}={size} should be a whole number of at least 1.")
    if type(scale) not in (int, float) or not scale > 0:
        raise qsabench.InputError(f"scale={scale} should be a number above 0.")

    def inputs() -> tuple[mx.array, mx.array]:
        # On CUDA an array of four bytes would live in host memory, and slow every load of it by MLX.
        padded = mx.contiguous(mx.full((16,), scale, mx.float32))
        return mx.random.normal((numtokens, 2 * intermediate)).astype(DTYPES[dtype]), padded

    return qsabench.Case(
        inputs=inputs,
        control=qsabench.Candidate(_stock, implementation="stock MLX, eager"),
        candidates={
            "compiled": qsabench.Deferred(_compiled),
            "kernel": qsabench.Deferred(partial(_bound, None)),
        },
        space=qsabench.Space(_build, configs=space_fields(backend)),
        view=plain.steps,
        tolerance=qsabench.Tolerance(max_abs=1, equal_fraction=1 - plain.MOST_DIFFERING),
        bytes=5 * numtokens * intermediate,
    )


def _stock(x: mx.array, scales: mx.array) -> mx.array:
    return plain.silu_mul_fp8(x, scales[0])


def _compiled(*_: mx.array) -> qsabench.Candidate:
    return qsabench.Candidate(mx.compile(_stock), implementation=compile_label())


def _build(fields: dict[str, Any]) -> qsabench.Deferred:
    return qsabench.Deferred(partial(_bound, SiluConfig.from_fields(fields)))


def _bound(config: SiluConfig | None, x: mx.array, scales: mx.array) -> qsabench.Candidate:
    if config:
        if reason := kernel.unsupported(x, config):
            raise qsabench.Skip(reason)
        kernel.precompile_space(x.dtype)
    # A model's scale is a constant. It is read from a copy, since reading moves an array off the GPU.
    scale = float(scales[:1] * 1)
    run = kernel.bind(x, scale, config)
    return qsabench.Candidate(lambda x, _: run(x, scale), implementation=kernel.implementation(x, config))
