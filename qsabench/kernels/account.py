"""What `accelerate` did to a model: which form each linear layer takes, and why."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby

import mlx.core as mx

from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul import linear, routes
from qsabench.kernels.matmul.plain import Activation, Epilogue, Weight, each_array, kind_of, shape_of
from qsabench.machine.backend import active_backend

# The numbers of rows that the account describes.
_ROWS = (1, 2, 3, 4, 6, *(2**power for power in range(3, 16)))
# More rows than these fill any GPU, and would only make a tuning longer.
_TUNED_ROWS = (4, 16, 64, 256, 1024, 4096)


@dataclass(frozen=True)
class LayerUse:
    """One layer. `note` says why it could not become int8. `like` is its weight, without the memory."""

    path: str
    dtype: mx.Dtype
    note: str | None
    like: Weight = field(repr=False)

    @classmethod
    def of(cls, path: str, weight: Weight, dtype: mx.Dtype, note: str | None) -> "LayerUse":
        return cls(path, dtype, note, each_array(lambda x: mx.zeros(x.shape, x.dtype), weight))

    @property
    def layer(self) -> str:
        """Its storage and shape, as `qsabench tune layers` names them."""
        outputs, depth = shape_of(self.like)
        return f"{kind_of(self.like)}:{outputs}x{depth}"

    @property
    def is_untuned(self) -> bool:
        """Whether a table would decide for this layer, and none does."""
        found = routes.tuned(Epilogue.NONE, kind_of(self.like), *shape_of(self.like), _ROWS[-1])
        return not isinstance(self.like, Int8Weight) and not found.is_tuned

    def runs(self, rows: int) -> str:
        """What a call on this many rows runs, with the reason where that is not a kernel."""
        x: Activation = mx.zeros((rows, shape_of(self.like)[1]), self.dtype)
        if isinstance(self.like, Int8Weight) and isinstance(x, mx.array):
            x = Int8Activation.of(x, self.like.group)
        return linear.describe(x, self.like)


@dataclass(frozen=True, repr=False)
class Account:
    """`layers` are those that were changed. `left` says why each other linear layer was not, by its path."""

    layers: tuple[LayerUse, ...]
    left: Mapping[str, str]

    @property
    def tune_command(self) -> str | None:
        """The command that tunes the shapes for which this device has no table, if there are any."""
        untuned = [uses[0] for uses in self._alike() if uses[0].is_untuned]
        if not untuned:
            return None
        names, dtype = (
            json.dumps(sorted({use.layer for use in untuned})),
            str(untuned[0].dtype).rpartition(".")[2],
        )
        settings = ["--set", f"layer={names}", "--set", f"dtype={dtype}"]
        if active_backend() != "cpu":
            settings += ["--set", f"tokens={list(_TUNED_ROWS)}"]
        return shlex.join(["qsabench", "tune", "layers", *settings, "--table", str(routes.own_table())])

    def __repr__(self) -> str:
        lines = [line for uses in self._alike() for line in _described(uses)]
        for reason in dict.fromkeys(self.left.values()):
            paths = [path for path, each in self.left.items() if each == reason]
            lines.append(f"{_named(paths)}: unchanged, because {reason}")
        if command := self.tune_command:
            lines += ["To find the quickest forms on this device, run this once:", f"  {command}"]
        return "\n".join(lines) or "The model has no linear layer."

    def _alike(self) -> list[list[LayerUse]]:
        groups: dict[tuple[str, mx.Dtype], list[LayerUse]] = {}
        for use in self.layers:
            groups.setdefault((use.layer, use.dtype), []).append(use)
        return list(groups.values())


def _described(uses: list[LayerUse]) -> list[str]:
    first = uses[0]
    lines = [
        f"{_named([use.path for use in uses])}: {first.layer}" + (f" ({first.note})" if first.note else "")
    ]
    spans = [(next(rows), form) for form, rows in groupby(_ROWS, first.runs)]
    if len(spans) == 1:
        return [*lines, f"  {spans[0][1]}"]
    return lines + [f"  from {rows:,} {'row' if rows == 1 else 'rows'}: {form}" for rows, form in spans]


def _named(paths: list[str]) -> str:
    first = paths[0] or "The layer"
    return f"{first} and {len(paths) - 1} more" if paths[1:] else first
