"""The sizes that the two QSA suites share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

import qsabench
from qsabench.kernels.dispatch import Choice
from qsabench.kernels.qsa import Config
from qsabench.machine.memory import shortage

RATIO = Config().ratio
_CPU_TOPK = 16


def grid(backend: str) -> list[dict[str, int | str]]:
    """The real model's decoding, drafting and prompt steps, or a miniature of them for the CPU."""
    rows, contexts = ((1, 8), (128, 512)) if backend == "cpu" else ((1, 8, 2048), (8192, 32768, 131072))
    return [{"rows": count, "context": context} for count in rows for context in contexts]


@dataclass(frozen=True)
class Shape:
    """The last `rows` of `context` tokens, each of which keeps `topk` blocks."""

    rows: int
    context: int
    topk: int

    @classmethod
    def checked(cls, backend: str, rows: int, context: int, topk: int | None) -> "Shape":
        if topk is None:
            topk = _CPU_TOPK if backend == "cpu" else Config().topk
        for name, value in (("rows", rows), ("context", context), ("topk", topk)):
            if type(value) is not int or value < 1:
                raise qsabench.InputError(f"{name} should be a whole number above 0, not {value!r}.")
        if context < max(rows, RATIO):
            raise qsabench.InputError(
                f"context={context} should hold the {rows} rows and at least one block of {RATIO} tokens."
            )
        return cls(rows, context, topk)

    @property
    def pos(self) -> int:
        return self.context - self.rows

    @property
    def blocks(self) -> int:
        return self.context // RATIO

    @property
    def kept(self) -> int:
        return min(self.topk, self.blocks)


def working_dtype(backend: str) -> mx.Dtype:
    """MLX's 16-bit matmul on the CPU is too slow to be worth timing."""
    return mx.float32 if backend == "cpu" else mx.bfloat16


def require_memory(needed: float) -> None:
    """Skip work that would hold more bytes than the GPU has to spare."""
    if reason := shortage(needed):
        raise qsabench.Skip(reason)


def as_candidate(run: Callable[..., object], choice: Choice[Any]) -> qsabench.Candidate:
    """`run` calls the chosen function. The labels say so when that is no kernel."""
    warning = choice.reason and f"Plain MLX stands in for the kernel: {choice.reason}."
    return qsabench.Candidate(run, implementation=choice.implementation, warning=warning)
