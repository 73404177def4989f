"""The linear layers on Apple GPUs with matrix units: one MPP kernel, with the epilogue inside it.

MLX's own product uses the same units, and no shape is known at which this kernel is sure to beat it. So each
shape is raced once on the Mac itself.
"""

import time
from collections.abc import Callable
from functools import cache, partial

import mlx.core as mx

from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul import metal, plain
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import Epilogue, QuantizedWeight, Weight, arrays_of
from qsabench.kernels.probe import KernelFunction, check, noise, prefilled
from qsabench.kernels.source import fixed_launch
from qsabench.machine.backend import has_matrix_units

Layer = Callable[..., mx.array]

# The tile that MLX itself uses on an M5.
CONFIG = TileConfig((64, 128, 256), 8, walk=8)
# The kernel may take this share of MLX's time at most, so that noise does not choose it.
_MOST_TIME = 0.97
_ROUNDS = 5
# This many rows fill any Mac's GPU, so more would only make the race longer.
_MOST_RACED_ROWS = 4096


def kernel(epilogue: Epilogue) -> Kernel[..., Layer]:
    return Kernel(
        backend="metal",
        label="Metal kernel mpp_layer",
        unsupported=partial(_unsupported, epilogue),
        probe=partial(_probe, epilogue),
        no_gain=partial(_no_gain, epilogue),
        bind=partial(bind, epilogue),
    )


def bind(epilogue: Epilogue, x: mx.array, weight: Weight, *_: mx.array, for_probe: bool = False) -> Layer:
    """Fix the launches for operands of these shapes and this dtype. Each call decodes a quantised weight."""
    multiply: KernelFunction = metal.matmul_kernel("mpp_layer", ("x", "w", "gate", "residual"))
    arguments = metal.launch_arguments(x, arrays_of(weight)[0].shape[0] // epilogue.halves, CONFIG)
    arguments["template"] += [
        ("GATED", epilogue is Epilogue.SWIGLU),
        ("RESIDUAL", epilogue is Epilogue.RESIDUAL),
    ]
    launch = fixed_launch(prefilled(multiply) if for_probe else multiply, **arguments)
    dense = metal.decoder(weight, for_probe)

    def layer(x: mx.array, weight: Weight, *operands: mx.array) -> mx.array:
        # X fills the places of the operands that only the residual's epilogue reads.
        return launch(x, dense(weight), *(operands or (x, x)))[0]

    return layer


def _unsupported(epilogue: Epilogue, x: mx.array, weight: Weight, *operands: mx.array) -> str | None:
    if not has_matrix_units():
        return "the kernel needs the matrix units of an M5 or later"
    if any(operand.dtype != x.dtype or operand.size < metal.MIN_ELEMENTS for operand in operands):
        return f"the gate and the residual need X's dtype, and {metal.MIN_ELEMENTS} elements or more"
    return metal.MPP_PIECES.unsupported(x, weight, CONFIG)


def _probe(epilogue: Epilogue, x: mx.array, weight: Weight, *_: mx.array) -> str | None:
    small_x, small, product = metal.small_product(x, weight, CONFIG, epilogue.halves)
    shapes = [product.shape[1:], product.shape] if epilogue is Epilogue.RESIDUAL else []
    operands = [noise(shape, x.dtype, seed=2) for shape in shapes]
    layer = bind(epilogue, small_x, small, for_probe=True)
    expected = epilogue.apply(product, *operands).astype(x.dtype)
    return check(lambda: [layer(small_x, small, *operands)], [expected])


def _no_gain(epilogue: Epilogue, x: mx.array, weight: Weight, *_: mx.array) -> str | None:
    # Rounded down to a power of two, so that prompts of many lengths share a few races.
    rows = min(2 ** (x.shape[0].bit_length() - 1), _MOST_RACED_ROWS)
    storage = (weight.bits, weight.group_size) if isinstance(weight, QuantizedWeight) else None
    share = _share_of_stock(epilogue, (rows, arrays_of(weight)[0].shape[0], x.shape[1]), x.dtype, storage)
    return f"on this Mac the kernel takes {share:.2f} of MLX's time" if share > _MOST_TIME else None


@cache
def _share_of_stock(
    epilogue: Epilogue, shape: tuple[int, int, int], dtype: mx.Dtype, storage: tuple[int, int] | None
) -> float:
    """The kernel's best time over that of MLX's compiled operations, on random operands."""
    m, n, k = shape
    shapes = [(m, k), (n, k), *([(n,), (m, n)] if epilogue is Epilogue.RESIDUAL else [])]
    x, dense, *operands = (mx.random.normal(each, dtype, key=mx.random.key(0)) for each in shapes)
    weight = QuantizedWeight.of(dense, *storage) if storage else dense
    mx.eval(x, arrays_of(weight), operands)
    ours = partial(bind(epilogue, x, weight), x, weight, *operands)
    stock = partial(mx.compile(lambda x, *rest: plain.finished(epilogue, x, weight, *rest)), x, *operands)
    rounds = [(_seconds(ours), _seconds(stock)) for _ in range(_ROUNDS)]
    return min(each for each, _ in rounds) / min(each for _, each in rounds)


def _seconds(call: Callable[[], mx.array]) -> float:
    start = time.perf_counter()
    mx.eval(call())
    return time.perf_counter() - start
