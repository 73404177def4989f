"""Work whose cost can be raised by a known percentage without changing its output.

For the timing tools that need a file of their own, this is also a pytest-benchmark test and a pyperf
script. Both read the percentage from EXTRA.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import mlx.core as mx

DEPTH, SPARE_DEPTH = 14336, 1024


def chain(extra_pct: int) -> Callable[[mx.array], mx.array]:
    """Equal steps, about a millisecond in all on a CPU."""

    def run(x: mx.array) -> mx.array:
        for _ in range(100 + extra_pct):
            x = mx.abs(x)
        return x

    return run


@cache
def chain_input() -> mx.array:
    x = mx.random.normal((256, 256), key=mx.random.key(0))
    mx.eval(x)
    return x


def torch_matmuls(extra_pct: int) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """A bf16 matmul of about a millisecond on an H100, and the same over more columns, which are zero."""
    x, w = _torch_operands()
    deeper = DEPTH + round(DEPTH * extra_pct / 100 / 8) * 8
    return lambda: x[:, :DEPTH] @ w[:, :DEPTH].T, lambda: x[:, :deeper] @ w[:, :deeper].T


def torch_softmaxes(rows: int) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """One softmax twice. On an H100, 16,384 rows take about 100 µs, and one row 2 µs."""
    x = _softmax_input(rows)
    return lambda: x.softmax(-1), lambda: x.softmax(-1)


@cache
def _softmax_input(rows: int) -> Any:
    import torch

    return torch.randn(
        rows, 1024 if rows == 1 else 2048, device="cuda", generator=torch.Generator("cuda").manual_seed(0)
    )


@cache
def _torch_operands() -> tuple[Any, Any]:
    import torch

    torch.manual_seed(0)
    x, w = (torch.randn(rows, DEPTH + SPARE_DEPTH, device="cuda").bfloat16() for rows in (4181, 5376))
    x[:, DEPTH:] = 0
    return x, w


def _evaluated(extra_pct: int) -> Callable[[], None]:
    function, x = chain(extra_pct), chain_input()
    return lambda: mx.eval(function(x))


def test_control(benchmark: Any) -> None:
    benchmark(_evaluated(0))


def test_candidate(benchmark: Any) -> None:
    benchmark(_evaluated(int(os.environ["EXTRA"])))


if __name__ == "__main__":
    import pyperf

    pyperf.Runner().bench_func("chain", _evaluated(int(os.environ["EXTRA"])))
