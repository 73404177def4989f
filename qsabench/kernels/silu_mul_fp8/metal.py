"""`silu_mul_fp8` on Apple GPUs."""

from functools import cache, partial
from pathlib import Path

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.probe import KernelFunction, check, noise, prefilled
from qsabench.kernels.silu_mul_fp8 import plain, tiling
from qsabench.kernels.silu_mul_fp8.config import SiluConfig
from qsabench.kernels.source import fixed_launch, kernel_from

# The kernel writes NaN as 0x7F, so it never writes this.
UNWRITTEN_CODE = 0xFF
# Both end in partial tiles. One width is whole vectors, and the other is not.
_PROBE_SHAPES = ((11, 2 * 1096), (19, 2 * 301))
_PROBE_SCALE = 0.37

_kernel = partial(
    kernel_from, Path(__file__).with_name("silu_mul_fp8.metal"), ["x", "scale", "sizes"], ["codes"]
)


def bind(x: mx.array, config: SiluConfig) -> tiling.Bound:
    return tiling.in_launches(partial(_bind, _kernel(), config, x.dtype), config, x)


def probe(config: SiluConfig, dtype: mx.Dtype) -> str | None:
    """Why this config's kernel fails on small inputs, if it does."""
    inputs = [noise(shape, dtype, seed) for seed, shape in enumerate(_PROBE_SHAPES)]
    expected = [plain.silu_mul_fp8(x, _PROBE_SCALE) for x in inputs]

    def run() -> list[mx.array]:
        kernel = prefilled(_kernel(), UNWRITTEN_CODE)
        outputs = [_bind(kernel, config, dtype, x.shape)(x, _PROBE_SCALE) for x in inputs]
        return list(map(plain.snapped, outputs, expected))

    return check(run, expected)


_probed = cache(probe)


def _bind(
    kernel: KernelFunction, config: SiluConfig, dtype: mx.Dtype, shape: tuple[int, ...]
) -> tiling.Bound:
    tokens, width = tiling.extent(shape)
    sizes = mx.array([tokens, width, *tiling.tile_counts(config, tokens, width)], mx.uint32)
    launch = fixed_launch(
        kernel,
        template=[("T", dtype), *tiling.constants(config).items()],
        grid=(tiling.tile_count(config, tokens, width) * config.threads, 1, 1),
        threadgroup=(config.threads, 1, 1),
        output_shapes=[(*shape[:-1], width)],
        output_dtypes=[mx.uint8],
    )

    def run(x: mx.array, scale: plain.Scale) -> mx.array:
        return launch(x, plain.as_array(scale).reshape(1), sizes)[0]

    return run


KERNEL = Kernel(
    backend="metal",
    label="Metal kernel",
    unsupported=tiling.unsupported,
    probe=lambda x, config: _probed(config, x.dtype),
    bind=bind,
)
