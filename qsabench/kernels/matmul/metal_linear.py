"""The linear layers on Apple GPUs: one MPP kernel, with the epilogue inside it, for floats or for int8."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx

from qsabench.kernels import int8
from qsabench.kernels.dispatch import Kernel
from qsabench.kernels.int8 import Int8Activation, Int8Weight
from qsabench.kernels.matmul import metal, plain, routes
from qsabench.kernels.matmul.config import TileConfig
from qsabench.kernels.matmul.plain import NO_EXTRAS, Activation, Epilogue, Extras, Weight, shape_of
from qsabench.kernels.matmul.tiled import TiledKernel
from qsabench.kernels.probe import check, noise, prefilled
from qsabench.kernels.source import fixed_launch

Layer = Callable[..., mx.array]

INT8 = "mpp_int8"
# The tile that MLX itself uses on an M5.
CONFIG = TileConfig((64, 128, 256), 8, walk=8)
_INT8_STEPS = (128, 256)
_INPUTS = ("x", "w", "x_scales", "w_scales", "bias", "gate", "residual", "picks")


@dataclass(frozen=True)
class LayerPlan:
    """What the kernel's text depends on, besides the dtypes. mpp_layer.metal explains `pieces`."""

    epilogue: Epilogue
    config: TileConfig
    pieces: bool
    extras: Extras = NO_EXTRAS


def kernel(epilogue: Epilogue, for_int8: bool = False) -> Kernel[..., Layer]:
    def planned(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(x: Activation, weight: Weight, *operands: mx.array, **options: Any) -> Any:
            route = routes.route(epilogue, x, weight)
            config = route.config if route.config and route.variant != metal.SIMDGROUP.name else CONFIG
            pieces = route.variant != metal.MPP.name and _has_pieces(config)
            return function(LayerPlan(epilogue, config, pieces, Extras.of(*operands, **options)), x, weight)

        return call

    variants = (routes.KERNEL, metal.MPP.name, metal.MPP_PIECES.name)
    return Kernel(
        backend="metal",
        label=f"Metal kernel {INT8 if for_int8 else 'mpp_layer'}",
        unsupported=planned(unsupported),
        no_gain=None if for_int8 else partial(routes.passes_over, variants, epilogue),
        probe=planned(probe),
        bind=planned(bind),
    )


def unsupported(plan: LayerPlan, x: Activation, weight: Weight) -> str | None:
    if reason := metal.mpp_unavailable():
        return reason
    if not isinstance(x, Int8Activation):
        return metal.unsupported("mpp", x, weight, plan.config)
    if x.dtype not in metal.DTYPES or not x.codes.size:
        return f"the kernel takes no empty input, and only {', '.join(map(str, metal.DTYPES))}"
    return int8.unlike_int8(x, weight) or metal.unsupported_launch("mpp", x, weight, plan.config)


def bind(plan: LayerPlan, x: Activation, weight: Weight, for_probe: bool = False) -> Layer:
    """Fix the launches for operands of these shapes and this dtype. Each call decodes a quantised weight."""
    multiply, epilogue, dtype = metal.matmul_kernel("mpp_layer", _INPUTS), plan.epilogue, x.dtype
    arguments = metal.launch_arguments(x, shape_of(weight)[0] // epilogue.halves, plan.config)
    arguments["template"] += [
        ("In", mx.int8 if isinstance(x, Int8Activation) else dtype),
        ("PIECES", plan.pieces),
        ("GATED", epilogue is Epilogue.SWIGLU),
        ("VALUE_FIRST", plan.extras.value_first),
        ("BIAS", plan.extras.bias),
        ("RESIDUAL", epilogue is Epilogue.RESIDUAL),
        ("INDEXED", plan.extras.gates > 0),
    ]
    launch = fixed_launch(prefilled(multiply) if for_probe else multiply, **arguments)
    dense = metal.decoder(weight, for_probe)

    def layer(x: Activation, weight: Weight, *operands: mx.array, **options: Any) -> mx.array:
        scales: tuple[mx.array | None, ...] = (None, None)
        if isinstance(x, Int8Activation) and isinstance(weight, Int8Weight):
            scales = x.scales, weight.scales
            x, weight = x.codes, weight.codes
        floats = options.get("bias"), *(operands or (None, None))
        return launch(
            x,
            dense(weight),
            *(_in_device_memory(each, mx.float32) for each in scales),
            *(_in_device_memory(each, dtype) for each in floats),
            _in_device_memory(options.get("index"), mx.int32),
        )[0]

    return layer


def probe(plan: LayerPlan, x: Activation, weight: Weight) -> str | None:
    """Why this kernel fails on a small ragged product of operands like these, if it does."""
    small_x, small, product = _small_product(plan, x, weight)
    (m, n), operands = product.shape, []
    options: dict[str, Any] = {"bias": noise((n,), x.dtype, seed=2)} if plan.extras.bias else {}
    if plan.epilogue is Epilogue.RESIDUAL:
        operands = [
            noise((3, n) if plan.extras.gates else (n,), x.dtype, seed=3),
            noise((m, n), x.dtype, seed=4),
        ]
    if plan.extras.gates:
        options["index"] = mx.arange(m) % 3
    expected = plan.epilogue.apply(product, *operands, **options, value_first=plan.extras.value_first)
    layer = bind(plan, small_x, small, for_probe=True)
    return check(lambda: [layer(small_x, small, *operands, **options)], [expected.astype(x.dtype)])


def _small_product(plan: LayerPlan, x: Activation, weight: Weight) -> tuple[Activation, Weight, mx.array]:
    if not isinstance(weight, Int8Weight):
        return metal.small_product(x, weight, plan.config, plan.epilogue.halves)
    left, right, _ = metal.small_product(x, weight.codes, plan.config, plan.epilogue.halves)
    rounded = Int8Activation.of(left), Int8Weight.of(plain.decoded(right))
    return *rounded, int8.product(*rounded)


def _in_device_memory(array: mx.array | None, dtype: mx.Dtype) -> mx.array:
    """An input that is large enough for MLX to pass it there. One that the kernel does not read is zeros."""
    if array is None:
        return mx.zeros(metal.MIN_ELEMENTS, dtype)
    if array.size >= metal.MIN_ELEMENTS:
        return array
    # The kernel counts the gates by the first axis, so the padding goes after the values and keeps that axis.
    return mx.pad(array.reshape(-1), (0, len(array) * metal.MIN_ELEMENTS - array.size)).reshape(
        len(array), -1
    )


def _has_pieces(config: TileConfig) -> bool:
    return (*config.tile[:2], config.simdgroups) in metal.PIECED_SHAPES


def _int8_configurations(depth: int, _bits: int | None) -> tuple[TileConfig, ...]:
    tiles = metal.stepped(tuple(dict.fromkeys(metal.PIECED_SHAPES + metal.MPP_SHAPES)), _INT8_STEPS, depth)
    return tuple(TileConfig(tile, simdgroups, walk) for tile, simdgroups in tiles for walk in metal.WALKS)


def _bare(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, weight, config: function(
        LayerPlan(Epilogue.NONE, config, _has_pieces(config)), x, weight
    )


TILED_INT8 = TiledKernel(
    backend="metal",
    name=INT8,
    label=f"Metal kernel {INT8}",
    configurations=_int8_configurations,
    int8=True,
    unsupported=_bare(lambda plan, x, weight: int8.unlike_int8(x, weight) or unsupported(plan, x, weight)),
    probe=_bare(probe),
    bind=_bare(bind),
)
