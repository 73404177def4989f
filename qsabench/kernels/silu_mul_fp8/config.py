"""How a kernel divides the work, in the fields of Helion's configs, and the configs worth tuning."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from qsabench.machine.backend import Backend
from qsabench.tables.known_schemas import VLLM_SILU_MUL_FP8

WARP = 32
# This kernel takes the configs of vLLM's table for the operator, so that schema's rules are its own.
SCHEMA = VLLM_SILU_MUL_FP8
# The fields that each back end acts on.
FIELDS: dict[str, tuple[str, ...]] = {
    "cuda": SCHEMA.fields_used_on("nvidia"),
    "metal": SCHEMA.fields_used_on("apple"),
    "cpu": SCHEMA.fields_used_on("cpu"),
}


@dataclass(frozen=True)
class SiluConfig:
    """One entry of a table. The fields nest as they do there, and have Helion's defaults.

    docs/kernels/silu-mul-fp8.md says what each field means.
    """

    block_sizes: tuple[int, int]
    flatten_loops: tuple[bool] = (False,)
    loop_orders: tuple[tuple[int, int]] = ((0, 1),)
    l2_groupings: tuple[int] = (1,)
    num_warps: int = 4
    load_eviction_policies: tuple[str, str, str] = ("", "", "")

    def __post_init__(self) -> None:
        SCHEMA.check(vars(self))
        for name in SCHEMA.rules:
            object.__setattr__(self, name, _nested(tuple, getattr(self, name)))

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "SiluConfig":
        """A table's config, less the fields that have no meaning here. Raises `InputError`."""
        SCHEMA.check(fields)
        return cls(**{name: fields[name] for name in SCHEMA.rules if name in fields})

    def to_fields(self) -> dict[str, Any]:
        return {name: _nested(list, getattr(self, name)) for name in SCHEMA.rules}

    @property
    def flattened(self) -> bool:
        return self.flatten_loops[0]

    @property
    def swapped(self) -> bool:
        """Whether the loop order is [1, 0]."""
        return self.loop_orders[0][0] == 1

    @property
    def band(self) -> int:
        return 1 if self.flattened else self.l2_groupings[0]

    @property
    def area(self) -> int:
        return self.block_sizes[0] * self.block_sizes[1]

    @property
    def threads(self) -> int:
        return WARP * self.num_warps


def _nested(kind: type[Any], value: Any) -> Any:
    return kind(_nested(kind, item) for item in value) if isinstance(value, list | tuple) else value


def _flat(elements: int, warps: int = 4) -> SiluConfig:
    return SiluConfig((1, elements), flatten_loops=(True,), num_warps=warps)


def _tile(tokens: int, columns: int, warps: int = 4, *, swapped: bool = True, band: int = 1) -> SiluConfig:
    order = (1, 0) if swapped else (0, 1)
    return SiluConfig((tokens, columns), loop_orders=(order,), l2_groupings=(band,), num_warps=warps)


DEFAULT = _flat(2048, 4)


def space(backend: Backend | str) -> list[SiluConfig]:
    """The configs to try, for any shape. They differ only in fields that the back end acts on."""
    if backend == "cpu":
        return _cpu_space()
    # The keys are elements for each thread. A few give the lowest latency, and many the highest bandwidth.
    warps_for_each = {2: (2, 4, 8), 4: (4, 8, 16), 8: (2, 4, 8, 16), 16: (4, 8, 16), 32: (4, 8, 16)}
    configs = [
        _flat(each * WARP * warps, warps) for each, counts in warps_for_each.items() for warps in counts
    ]
    configs += [_tile(1, 256), _tile(1, 1024), _tile(2, 1024), _tile(4, 512, 8), _tile(8, 512, 8)]
    configs += [_tile(2, 1024, swapped=False), _tile(4, 512, swapped=False, band=4), _tile(4, 512, band=2)]
    if backend == "cuda":
        hints = [("first", "first", ""), ("first", "", "last"), ("last", "first", "")]
        runs = [_flat(2048, 4), _flat(4096, 8)]
        configs += [replace(run, load_eviction_policies=hint) for run in runs for hint in hints]
    return configs


@cache
def space_fields(backend: str) -> list[dict[str, Any]]:
    """`space` as a table holds it, with only the fields that the back end acts on."""
    return [{name: config.to_fields()[name] for name in FIELDS[backend]} for config in space(backend)]


def _cpu_space() -> list[SiluConfig]:
    """The CPU's configs. Each tile costs it a dozen MLX operations, so they are all large."""
    runs = [_flat(2**power) for power in range(11, 19)]
    sizes = [(4, 2048), (16, 1024), (16, 4096), (64, 512), (64, 4096)]
    tiles = [_tile(*size, swapped=swapped) for size in sizes for swapped in (True, False)]
    return runs + tiles + [_tile(*size, swapped=False, band=band) for size in sizes[:3] for band in (2, 4)]
