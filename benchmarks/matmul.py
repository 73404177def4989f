"""A matmul of about a millisecond on an H100, for showing what the harness itself can resolve.

qsabench run benchmarks/matmul.py --filter 'itself/*' --threshold 0.1 --budget 1
qsabench run benchmarks/matmul.py --filter 'zeros/*'
qsabench run benchmarks/matmul.py --filter 'zeros/*' --sustain 0.5 --blocks 8
"""

import mlx.core as mx

import qsabench

M, K, N = 4181, 14336, 5376


def operands(backend: str) -> tuple[mx.array, mx.array]:
    if backend == "cpu":
        raise qsabench.Skip("This matmul takes minutes without a GPU.")
    return mx.random.normal((M, K)).astype(mx.bfloat16), mx.random.normal((N, K)).astype(mx.bfloat16)


@qsabench.benchmark()
def itself(backend: str) -> qsabench.Case:
    """The true speedup is exactly 1."""
    return qsabench.Case(inputs=operands(backend), control=lambda x, w: x @ w.T, flops=2 * M * K * N)


@qsabench.benchmark()
def zeros(backend: str) -> qsabench.Case:
    """The same instructions on zeros draw less power, so a card at its power cap can clock them higher."""
    x, w = operands(backend)
    return qsabench.Case(
        inputs=(x, w, x * 0, w * 0),
        control=lambda x, w, *_: x @ w.T,
        candidates={"on_zeros": lambda _x, _w, x, w: x @ w.T},
        # The products differ on purpose. Only their shapes are compared.
        view=lambda y: y.shape,
        flops=2 * M * K * N,
    )
