"""The linear layers on Hopper: the kernel and tile that suit a shape, with the epilogue inside the kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.kernels import cuda_device
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.matmul import cuda, cuda_cost, cuda_decode, plain, routes
from qsabench.kernels.matmul.cuda_plan import DENSE_BITS, OperandFormat
from qsabench.kernels.matmul.plain import Activation, Epilogue, Extras, QuantizedWeight, Weight, shape_of

Layer = Callable[..., mx.array]

# The variants of a table that the wgmma kernel runs.
_WGMMA = (cuda.DENSE, cuda.FUSED, cuda.DECODE_FIRST)


def kernel(epilogue: Epilogue, for_int8: bool = False) -> Kernel[..., Layer]:
    """The wgmma kernel, in its form for the weights that it is given."""
    return Kernel(
        backend="cuda",
        label=f"CUDA kernel {cuda.INT8}" if for_int8 else "CUDA kernel",
        unsupported=partial(_unsupported, None, epilogue),
        no_gain=None if for_int8 else partial(_no_gain, _WGMMA, epilogue),
        bind=partial(_bind, None, epilogue),
    )


def quantised_kernels(epilogue: Epilogue) -> list[Kernel[..., Layer]]:
    """The other ways to multiply quantised weights."""
    few_rows: Kernel[..., Layer] = Kernel(
        backend="cuda",
        label=f"CUDA kernel {cuda.FEW_ROWS}",
        unsupported=partial(_unsupported, cuda.FEW_ROWS, epilogue),
        no_gain=partial(_no_gain, (cuda.FEW_ROWS,), epilogue),
        bind=partial(_bind, cuda.FEW_ROWS, epilogue),
    )
    # Our decoding is quicker than `mx.dequantize`, and MLX's product suits any shape.
    decoding: Kernel[..., Layer] = Kernel(
        backend="cuda",
        label="CUDA kernel decode, then MLX's matmul",
        unsupported=partial(_unsupported, cuda.FUSED, epilogue),
        no_gain=partial(_no_gain, (routes.DECODE,), epilogue),
        bind=_bind_decoding,
    )
    return [few_rows, decoding] if epilogue is Epilogue.NONE else [few_rows]


def _no_gain(
    variants: tuple[str, ...], epilogue: Epilogue, x: mx.array, weight: Weight, *_: mx.array, **options: Any
) -> str | None:
    if reason := routes.passes_over((routes.KERNEL, *variants), epilogue, x, weight):
        return reason
    # There is nothing to estimate, and the kernel's own reason says more.
    if _unsupported(None, epilogue, x, weight):
        return None
    route, shape = routes.route(epilogue, x, weight), _shape(epilogue, x, weight)
    if not isinstance(weight, QuantizedWeight):
        is_busy = route.is_exact or cuda_cost.fills_its_waves(shape)
        return None if is_busy else "the tiles would leave much of the GPU idle"
    if route.variant != routes.KERNEL:
        return None
    # With a bias or an epilogue, a kernel also saves a launch.
    if epilogue is Epilogue.NONE and not options and cuda_cost.is_bound_by_host(shape):
        return "the product is about as quick as its launch"
    if (quickest := cuda_cost.quickest_quantised(shape)) not in variants:
        return f"{quickest} suits this shape better"
    return None


def _shape(epilogue: Epilogue, x: Activation, weight: Weight) -> cuda_cost.ProductShape:
    bits = weight.bits if isinstance(weight, QuantizedWeight) else DENSE_BITS
    return cuda_cost.ProductShape(
        x.shape[0], *shape_of(weight), cuda_device.multiprocessors(), epilogue, bits
    )


def _unsupported(
    name: str | None, epilogue: Epilogue, x: Activation, weight: Weight, *_: mx.array, **__: Any
) -> str | None:
    name = name or cuda.kernels_for(weight)[-1]
    return cuda.unsupported(name, x, weight, cuda_cost.configurations(name, epilogue)[0], epilogue)


def _bind(
    name: str | None, epilogue: Epilogue, x: Activation, weight: Weight, *operands: mx.array, **options: Any
) -> Layer:
    route, extras = routes.route(epilogue, x, weight), Extras.of(*operands, **options)
    if route.config and not cuda.unsupported(route.variant, x, weight, route.config, epilogue):
        return cuda.bind(route.variant, x, weight, route.config, epilogue, extras)
    name = name or cuda.kernels_for(weight)[-1]
    return cuda.bind(
        name, x, weight, cuda_cost.best_config(name, _shape(epilogue, x, weight)), epilogue, extras
    )


def _bind_decoding(x: mx.array, weight: QuantizedWeight, **_: Any) -> Layer:
    storage = OperandFormat(x.dtype, weight.bits, weight.group_size)
    decode = cuda_decode.bind_decode(storage, *shape_of(weight))
    return lambda x, weight, **options: plain.finished(Epilogue.NONE, x, decode(weight), **options)
