"""`silu_mul_fp8` on the active back end, with a given config or the tuned one."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Protocol

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.kernels.silu_mul_fp8 import cpu, cuda, metal, plain, tiling
from qsabench.kernels.silu_mul_fp8.config import DEFAULT, SiluConfig
from qsabench.kernels.silu_mul_fp8.plain import Scale
from qsabench.kernels.silu_mul_fp8.tiling import Bound
from qsabench.machine.backend import active_backend
from qsabench.tables.lookup import lookup
from qsabench.tables.read import read_table
from qsabench.tables.silu import AXES
from qsabench.tables.table import Table

TABLE = Path(__file__).with_name("table.json")


class _Version(Protocol):
    NAME: str

    def unsupported(self, x: mx.array, config: SiluConfig) -> str | None: ...
    def precompile(self, config: SiluConfig, dtype: mx.Dtype) -> None: ...
    def bind(self, x: mx.array, config: SiluConfig) -> Bound: ...


_VERSIONS: dict[str, _Version] = {"cuda": cuda, "metal": metal, "cpu": cpu}


def silu_mul_fp8(x: mx.array, scale: Scale) -> mx.array:
    """`plain.silu_mul_fp8` by the tuned kernel, or by itself where no kernel can run."""
    _check_scale(scale)
    return _bound(tuple(x.shape), x.dtype, active_backend())(x, scale)


def bind(x: mx.array, scale: Scale, config: SiluConfig | None = None) -> Bound:
    """A function of an input with the shape and dtype of `x`, and of any scale.

    A config that cannot run is an `InputError`. With none, the plain version stands in.
    """
    _check_scale(scale)
    if not x.ndim or x.shape[-1] % 2 or not x.shape[-1]:
        raise InputError(f"x should end in an even number of gate and up values, but its shape is {x.shape}.")
    if reason := unsupported(x, config):
        if config:
            raise InputError(f"silu_mul_fp8 cannot run with this config: {reason}.")
        return plain.silu_mul_fp8
    run = _VERSIONS[active_backend()].bind(x, config or tuned_config(x))
    shape, dtype = x.shape, x.dtype

    def checked(x: mx.array, scale: Scale) -> mx.array:
        # The sizes are fixed, so another input would be read out of bounds.
        if x.shape != shape or x.dtype != dtype:
            raise InputError(f"this kernel is bound to {dtype} {shape}, but x is {x.dtype} {x.shape}.")
        return run(x, scale)

    return checked


def unsupported(x: mx.array, config: SiluConfig | None = None) -> str | None:
    """Why no kernel can run this input with this config, if none can."""
    if x.dtype not in tiling.DTYPES:
        return f"the kernel takes bfloat16 and float16, not {str(x.dtype).rpartition('.')[2]}"
    if not x.ndim or x.shape[-1] % 2:
        return "the last axis does not split into gate and up halves"
    if not x.size:
        return "the input is empty"
    config = config or tuned_config(x)
    if not tiling.fits(config, 1, x.shape[-1] // 2):
        return "one token needs more threads than a launch can have"
    return _VERSIONS[active_backend()].unsupported(x, config)


def implementation(x: mx.array, config: SiluConfig | None = None) -> str:
    """What `bind` would run."""
    if reason := unsupported(x, config):
        return f"plain MLX ({reason})"
    name = _VERSIONS[active_backend()].NAME
    if config:
        return name
    return f"{name}, {'tuned' if _shipped(_device_name()) else 'default'} config"


def precompile(config: SiluConfig, dtype: mx.Dtype) -> None:
    """Compile a config for every shape, where that can be done ahead. Threads may call this at once."""
    _VERSIONS[active_backend()].precompile(config, dtype)


def tuned_config(x: mx.array) -> SiluConfig:
    """The shipped table's config for this device and the shape of `x`, or else `DEFAULT`."""
    device = _device_name()
    if (table := _shipped(device)) is None:
        return DEFAULT
    tokens, width = tiling.extent(x.shape)
    return SiluConfig.from_fields(lookup(table, device, dict(zip(AXES, (width, tokens), strict=True))).config)


@lru_cache(maxsize=1024)
def _bound(shape: tuple[int, ...], dtype: mx.Dtype, backend: str) -> Bound:
    # These zeros are never evaluated, so they take no memory.
    return bind(mx.zeros(shape, dtype), 1.0)


@cache
def _shipped(device_name: str) -> Table | None:
    table = read_table(TABLE) if TABLE.exists() else None
    return table if table and table.find(device_name) else None


def _device_name() -> str:
    return str(mx.device_info()["device_name"])


def _check_scale(scale: Scale) -> None:
    if isinstance(scale, mx.array) and scale.size != 1:
        raise InputError(f"the scale should be one number, but its shape is {scale.shape}.")
