"""`silu_mul_fp8` on the active back end, with a given config or the tuned one."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.kernels.dispatch import Choice, Operator, Refusal
from qsabench.kernels.probe import noise
from qsabench.kernels.silu_mul_fp8 import cpu, cuda, metal, plain, tiling
from qsabench.kernels.silu_mul_fp8.config import DEFAULT, SCHEMA, SiluConfig, space
from qsabench.kernels.silu_mul_fp8.plain import Scale
from qsabench.kernels.silu_mul_fp8.tiling import Bound
from qsabench.machine.backend import active_backend
from qsabench.tables.lookup import lookup
from qsabench.tables.read import read_table
from qsabench.tables.table import Table

TABLE = Path(__file__).with_name("table.json")

# `SILU_MUL_FP8.choose(x, config).function` takes an input with the shape and dtype of `x`, and a scale.
SILU_MUL_FP8: Operator[[mx.array, SiluConfig], Bound] = Operator(
    "silu_mul_fp8",
    fallback=lambda x, config: Choice(plain.silu_mul_fp8, "plain MLX"),
    example=lambda kernel: (noise((11, 2 * 1096), mx.bfloat16, seed=0), DEFAULT),
)
SILU_MUL_FP8.register(cpu.KERNEL, metal.KERNEL, cuda.KERNEL)


def silu_mul_fp8(x: mx.array, scale: Scale) -> mx.array:
    """Run the tuned kernel, or `plain.silu_mul_fp8` where no kernel can run."""
    _check_scale(scale)
    return _bound(x)(x, scale)


def bind(x: mx.array, scale: Scale, config: SiluConfig | None = None) -> Bound:
    """A function of an input with the shape and dtype of `x`, and of any scale.

    A config that cannot run is an `InputError`. With none, the plain version stands in.
    """
    _check_scale(scale)
    if not x.ndim or x.shape[-1] % 2 or not x.shape[-1]:
        raise InputError(f"x should end in an even number of gate and up values, but its shape is {x.shape}.")
    choice = SILU_MUL_FP8.choose(x, config or tuned_config(x))
    if choice.reason:
        if config:
            raise InputError(f"silu_mul_fp8 cannot run with this config: {choice.reason}.")
        return choice.function
    run, shape, dtype = choice.function, x.shape, x.dtype

    def checked(x: mx.array, scale: Scale) -> mx.array:
        # The sizes are fixed, so another input would be read out of bounds.
        if x.shape != shape or x.dtype != dtype:
            raise InputError(f"this kernel is bound to {dtype} {shape}, but x is {x.dtype} {x.shape}.")
        return run(x, scale)

    return checked


def unsupported(x: mx.array, config: SiluConfig | None = None) -> str | None:
    """Why no kernel can run this input with this config, if none can."""
    found = SILU_MUL_FP8.find(x, config or tuned_config(x))
    return found.reason if isinstance(found, Refusal) else None


def implementation(x: mx.array, config: SiluConfig | None = None) -> str:
    """What `bind` would run."""
    found = SILU_MUL_FP8.find(x, config or tuned_config(x))
    if isinstance(found, Refusal):
        return f"plain MLX ({found.reason})"
    if config:
        return found.label
    return f"{found.label}, {'tuned' if _shipped(_device_name()) else 'default'} config"


def precompile(config: SiluConfig, dtype: mx.Dtype) -> None:
    """Compile a config for every shape, where that can be done ahead. Threads may call this at once."""
    if active_backend() == "cuda":
        cuda.precompile(config, dtype)


@cache
def precompile_space(dtype: mx.Dtype) -> None:
    """Compile every config that the tuner tries, on all cores.

    Errors are dropped here. A config that fails will fail again when it is bound, and is reported then.
    """
    with ThreadPoolExecutor() as pool:
        for config in space(active_backend()):
            pool.submit(precompile, config, dtype)


def tuned_config(x: mx.array) -> SiluConfig:
    """The shipped table's config for this device and the shape of `x`, or else `DEFAULT`."""
    device = _device_name()
    if not x.ndim or (table := _shipped(device)) is None:
        return DEFAULT
    tokens, width = tiling.extent(x.shape)
    shape = dict(zip(SCHEMA.axes, (width, tokens), strict=True))
    return SiluConfig.from_fields(lookup(table, device, shape).config)


@SILU_MUL_FP8.once_per_shape
def _bound(x: mx.array) -> Bound:
    return bind(x, 1.0)


@cache
def _shipped(device_name: str) -> Table | None:
    table = read_table(TABLE, check=SCHEMA.check) if TABLE.exists() else None
    return table if table and table.find(device_name) else None


def _device_name() -> str:
    return str(mx.device_info()["device_name"])


def _check_scale(scale: Scale) -> None:
    if isinstance(scale, mx.array) and scale.size != 1:
        raise InputError(f"the scale should be one number, but its shape is {scale.shape}.")
