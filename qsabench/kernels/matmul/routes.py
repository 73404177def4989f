"""Which form of a linear layer is quickest for a shape on this device, from the tables that `tune` writes."""

import math
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import product
from operator import index
from pathlib import Path
from typing import Any

import platformdirs

from qsabench.base.errors import InputError
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Activation, Epilogue, Weight, kind_of, shape_of
from qsabench.machine.backend import device_info
from qsabench.tables.keys import decode_key
from qsabench.tables.lookup import Pick, lookup

# MLX's own product, as the weight is stored or after `mx.dequantize`.
STOCK, DEQUANTIZE = "stock", "dequantize"
# The back end's own choice of a kernel and a tile, and our decoding followed by MLX's product.
KERNEL, DECODE = "kernel", "decode"

SHIPPED = Path(__file__).with_name("table.json")
SUFFIXES = {Epilogue.NONE: "", Epilogue.SWIGLU: "+swiglu", Epilogue.RESIDUAL: "+residual"}
_forced: ContextVar["Route | None"] = ContextVar("route", default=None)


@dataclass(frozen=True)
class Route:
    """`variant` is one of the four above, or a kernel of `run mpp` with its `config`.

    `is_exact` is false where the entry was tuned for a neighbouring shape.
    """

    variant: str
    config: TileConfig | None = None
    is_tuned: bool = True
    is_exact: bool = True

    @classmethod
    def of(cls, entry: Mapping[str, Any]) -> "Route":
        """The route that a table's config stands for."""
        if not re.fullmatch(r"[a-z0-9_]+", variant := entry["variant"]):
            raise ValueError(variant)
        if "tile" not in entry:
            return cls(variant)
        tile_m, tile_n, tile_k, simdgroups, walk = map(
            index, [*entry["tile"], entry["simdgroups"], entry["walk"]]
        )
        return cls(variant, TileConfig((tile_m, tile_n, tile_k), simdgroups, walk))


UNTUNED = Route(STOCK, is_tuned=False)


def own_table() -> Path:
    """Where the calls look for the user's table. It need not exist."""
    return Path(
        os.environ.get("QSABENCH_LAYERS") or platformdirs.user_config_path("qsabench") / "layers.json"
    )


def shape_key(kind: str, epilogue: Epilogue, outputs: int, depth: int, tokens: int) -> dict[str, Any]:
    return {"weights": kind + SUFFIXES[epilogue], "outputs": outputs, "depth": depth, "tokens": tokens}


def route(epilogue: Epilogue, x: Activation, weight: Weight) -> Route:
    return _forced.get() or tuned(epilogue, kind_of(weight), *shape_of(weight), math.prod(x.shape[:-1]))


def tuned(epilogue: Epilogue, kind: str, outputs: int, depth: int, tokens: int) -> Route:
    """The entry for this call, or else for the bare product.

    The user's table comes first, and speaks only for the weights that it was tuned on. The shipped one is a
    grid, in which the nearest weight stands in.
    """
    for table, call in product((own_table(), SHIPPED), (epilogue, Epilogue.NONE)):
        wanted = shape_key(kind, call, outputs, depth, tokens)
        pick = _at_or_below(table, wanted)
        found = decode_key(pick.key) if pick.key else {}
        if not found or (table != SHIPPED and (found["outputs"], found["depth"]) != (outputs, depth)):
            continue
        if int(found["tokens"]) > tokens:
            return Route(STOCK)
        try:
            return replace(Route.of(pick.config), is_exact=found == wanted)
        except (KeyError, TypeError, ValueError):
            raise InputError(
                f"{table}: {pick.key} is not a form of a linear layer. Write it with `qsabench tune layers`."
            ) from None
    return UNTUNED


def _at_or_below(table: Path, shape: dict[str, Any]) -> Pick:
    """An entry with no more tokens, if there is one. One with more would promise too much."""
    device, asked = device_info()["device_name"], shape["tokens"]
    while True:
        pick = lookup(table, device, shape | {"tokens": asked}, default={})
        if not pick.key or not asked or int(decode_key(pick.key)["tokens"]) <= shape["tokens"]:
            return pick
        asked //= 2


def passes_over(
    variants: Collection[str], epilogue: Epilogue, x: Activation, weight: Weight, *_: Any, **__: Any
) -> str | None:
    """Why a kernel that runs these variants should not be used, if it should not."""
    found = route(epilogue, x, weight)
    if not found.is_tuned:
        return "no table has been tuned for such a layer on this device"
    return None if found.variant in variants else f"the tuned table picks {found.variant}"


@contextmanager
def forced(only: Route) -> Iterator[None]:
    """Choices made meanwhile take this route, whatever the tables say."""
    token = _forced.set(only)
    try:
        yield
    finally:
        _forced.reset(token)
