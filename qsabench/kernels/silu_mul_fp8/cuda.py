"""`silu_mul_fp8` on NVIDIA GPUs."""

from functools import cache, lru_cache, partial
from pathlib import Path

import mlx.core as mx

from qsabench.base.counting import ceil_div
from qsabench.kernels import cuda_device, nvrtc
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.silu_mul_fp8 import tiling
from qsabench.kernels.silu_mul_fp8.config import SiluConfig
from qsabench.kernels.silu_mul_fp8.plain import Scale, reciprocal
from qsabench.tables.known_schemas import EVICTION_POLICIES

# The first compute capability with an instruction that converts to fp8.
OLDEST_CAPABILITY = (8, 9)
# MLX keeps an array of up to 8 bytes in host memory, and one load from there takes longer than the whole
# kernel. The scale's reciprocal is repeated to make an array that stays on the GPU.
FACTOR_COPIES = 16


def unsupported(x: mx.array, config: SiluConfig) -> str | None:
    if reason := tiling.unsupported(x, config):
        return reason
    if _capability() < OLDEST_CAPABILITY:
        return "the CUDA kernel needs compute capability 8.9 or later"
    return nvrtc.missing()


def precompile(config: SiluConfig, dtype: mx.Dtype) -> None:
    nvrtc.cubin(program(config, dtype), _architecture())


def bind(x: mx.array, config: SiluConfig) -> tiling.Bound:
    return tiling.in_launches(partial(_bind, config, x.dtype), config, x)


@cache
def program(config: SiluConfig, dtype: mx.Dtype) -> nvrtc.Program:
    """A config's program. It serves every shape, since the sizes are arguments."""
    loads = ("GATE_POLICY", "UP_POLICY", "SCALE_POLICY")
    policies = dict(zip(loads, map(EVICTION_POLICIES.index, config.load_eviction_policies), strict=True))
    numbers: dict[str, str | int] = {
        "BFLOAT": dtype == mx.bfloat16,
        "TYPE": '"bf16"' if dtype == mx.bfloat16 else '"f16"',
    }
    source = Path(__file__).with_name("silu_mul_fp8.cu")
    return nvrtc.Program.of([source], numbers | tiling.constants(config) | policies)


def division(divisor: int) -> tuple[int, int]:
    """A multiplier and shift such that n // divisor is 2 * n * multiplier >> 32 + shift, for n < 2**31."""
    shift = (divisor - 1).bit_length()
    return ceil_div(1 << 31 + shift, divisor), shift


def _bind(config: SiluConfig, dtype: mx.Dtype, shape: tuple[int, ...]) -> tiling.Bound:
    tokens, width = tiling.extent(shape)
    firsts, seconds = tiling.tile_counts(config, tokens, width)
    if config.flattened:
        divisor = tokens if config.swapped else width
    else:
        divisor = firsts if config.band == 1 else seconds
    multiplier, shift = division(divisor)
    launch = nvrtc.launcher(
        program(config, dtype),
        _architecture(),
        output_shapes=[(*shape[:-1], width)],
        output_dtypes=[mx.uint8],
        # MLX passes signed integers, and the multiplier's top bit is always set.
        scalars=[tokens, width, firsts, seconds, multiplier - 2**32, shift],
        grid=(firsts * seconds * config.threads, 1, 1),
        threadgroup=(config.threads, 1, 1),
        ensure_row_contiguous=True,
    )
    # For every direct launch MLX copies and hashes the kernel's machine code. A traced one does that once.
    replay = mx.compile(lambda x, factor: launch(inputs=[x, factor])[0])
    return lambda x, scale: replay(x, _factor(scale))


def _factor(scale: Scale) -> mx.array:
    """The scale's reciprocal in the GPU's own memory. A scale that was seen before costs no launch."""
    try:
        value = float(scale.item() if isinstance(scale, mx.array) else scale)  # type: ignore[arg-type]
    except ValueError:  # While `mx.compile` traces, an array has no value.
        return _padded(scale)
    # The cache's key is text, because as floats 0.0 and -0.0 would be the same key.
    return _known_factor(value.hex())


@lru_cache(maxsize=4096)
def _known_factor(scale: str) -> mx.array:
    factor = _padded(float.fromhex(scale))
    mx.eval(factor)
    return factor


def _padded(scale: Scale) -> mx.array:
    return mx.contiguous(mx.broadcast_to(reciprocal(scale), (FACTOR_COPIES,)))


def _architecture() -> str:
    return "sm_{}{}".format(*_capability())


_capability = cache(cuda_device.capability)

KERNEL = Kernel(backend="cuda", label="CUDA kernel", unsupported=unsupported, bind=bind)
