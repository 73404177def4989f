"""The fields of `silu_mul_fp8` tables that our kernels act on, and the values that they may have."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from qsabench.base.errors import InputError

AXES = ("intermediate", "numtokens")
TILING_FIELDS = ("block_sizes", "flatten_loops", "loop_orders", "l2_groupings")
METAL_FIELDS = (*TILING_FIELDS, "num_warps")
CUDA_FIELDS = (*METAL_FIELDS, "load_eviction_policies")
POLICIES = ("", "first", "last")
# Triton's limit on a tile.
LARGEST_TILE = 2**20


def is_silu(axes: Iterable[str], configs: Iterable[Mapping[str, Any]]) -> bool:
    """Whether entries with these axes and configs are for `silu_mul_fp8`."""
    return tuple(axes) == AXES and any("block_sizes" in config for config in configs)


def fields_used_on(platform: str) -> tuple[str, ...]:
    if platform.startswith(("nvidia", "tesla")):
        return CUDA_FIELDS
    return METAL_FIELDS if platform.startswith("apple") else TILING_FIELDS


def check_fields(config: Mapping[str, Any]) -> None:
    """Only `block_sizes` must be there, and fields of other names may hold anything."""
    if "block_sizes" not in config:
        raise InputError("block_sizes is missing.")
    for name, (is_valid, rule) in _RULES.items():
        if name in config and not is_valid(config[name]):
            raise InputError(f"{name} should be {rule}, but is {reprlib.repr(config[name])}.")


def _is_count(value: object, most: int) -> bool:
    return type(value) is int and 1 <= value <= most


def _is_power_of_two(value: Any, most: int = LARGEST_TILE) -> bool:
    return _is_count(value, most) and value.bit_count() == 1


def _is_list(value: object, length: int, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and len(value) == length and all(map(is_item, value))


def _is_order(value: Any) -> bool:
    return _is_list(value, 2, lambda axis: type(axis) is int) and sorted(value) == [0, 1]


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "block_sizes": (
        lambda sizes: _is_list(sizes, 2, _is_power_of_two) and sizes[0] * sizes[1] <= LARGEST_TILE,
        f"two powers of two, [tokens, columns], whose product is at most {LARGEST_TILE}",
    ),
    "flatten_loops": (lambda flags: _is_list(flags, 1, lambda flag: type(flag) is bool), "[true] or [false]"),
    "loop_orders": (lambda orders: _is_list(orders, 1, _is_order), "[[0, 1]] or [[1, 0]]"),
    "l2_groupings": (
        lambda bands: _is_list(bands, 1, lambda band: _is_count(band, 1024)),
        "a list of one whole number from 1 to 1024",
    ),
    "num_warps": (lambda warps: _is_power_of_two(warps, 32), "1, 2, 4, 8, 16 or 32"),
    "load_eviction_policies": (
        lambda policies: _is_list(policies, 3, lambda policy: policy in POLICIES),
        'three of "", "first" and "last", for the gate, up and scale loads',
    ),
}
