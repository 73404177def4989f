"""The kinds of table that are checked without being asked: vLLM's files do not say what they are for."""

from collections.abc import Callable
from typing import Any

from qsabench.tables.schema import ConfigSchema

EVICTION_POLICIES = ("", "first", "last")
# Triton's limit on a tile.
_LARGEST_TILE = 2**20
_TILING = ("block_sizes", "flatten_loops", "loop_orders", "l2_groupings")
_APPLE = (*_TILING, "num_warps")
_NVIDIA = (*_APPLE, "load_eviction_policies")


def _is_count(value: object, most: int) -> bool:
    return type(value) is int and 1 <= value <= most


def _is_power_of_two(value: Any, most: int = _LARGEST_TILE) -> bool:
    return _is_count(value, most) and value.bit_count() == 1


def _is_list(value: object, length: int, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and len(value) == length and all(map(is_item, value))


def _is_order(value: Any) -> bool:
    return _is_list(value, 2, lambda axis: type(axis) is int) and sorted(value) == [0, 1]


_HELION_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "block_sizes": (
        lambda sizes: _is_list(sizes, 2, _is_power_of_two) and sizes[0] * sizes[1] <= _LARGEST_TILE,
        f"two powers of two, [tokens, columns], whose product is at most {_LARGEST_TILE}",
    ),
    "flatten_loops": (lambda flags: _is_list(flags, 1, lambda flag: type(flag) is bool), "[true] or [false]"),
    "loop_orders": (lambda orders: _is_list(orders, 1, _is_order), "[[0, 1]] or [[1, 0]]"),
    "l2_groupings": (
        lambda bands: _is_list(bands, 1, lambda band: _is_count(band, 1024)),
        "a list of one whole number from 1 to 1024",
    ),
    "num_warps": (lambda warps: _is_power_of_two(warps, 32), "1, 2, 4, 8, 16 or 32"),
    "load_eviction_policies": (
        lambda policies: _is_list(policies, 3, lambda policy: policy in EVICTION_POLICIES),
        'three of "", "first" and "last", for the gate, up and scale loads',
    ),
}

VLLM_SILU_MUL_FP8 = ConfigSchema(
    axes=("intermediate", "numtokens"),
    required="block_sizes",
    rules=_HELION_RULES,
    used_fields={"nvidia": _NVIDIA, "tesla": _NVIDIA, "apple": _APPLE, "": _TILING},
)
KNOWN_SCHEMAS = (VLLM_SILU_MUL_FP8,)
