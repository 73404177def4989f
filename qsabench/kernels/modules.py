"""Putting the linear kernels into any `mlx.nn` model, in place."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from qsabench.base.errors import InputError
from qsabench.kernels.account import Account, LayerUse
from qsabench.kernels.fused_call import OnArrays, specialised
from qsabench.kernels.int8 import GROUPS, Int8Activation, Int8Weight
from qsabench.kernels.matmul import linear
from qsabench.kernels.matmul.plain import (
    Activation,
    Epilogue,
    QuantizedWeight,
    Weight,
    decoded,
    shape_of,
)

# A quantised weight's bits and group size.
Packing = tuple[int, int] | None

# What the exact layers run, by their input and weight. Each is right for any arrays, and quick for those.
_RUNS: dict[Hashable, OnArrays | None] = {}
_MOST_REMEMBERED = 4096


class _Routed(nn.Module):  # type: ignore[misc]
    """A layer that keeps its parameters, and MLX's own product wherever that is the quickest."""

    # Decoding a token is bound by the host, so the size of the last such input is all that a call looks at.
    _stock_size = -1

    def _by_kernel(self, arrays: list[mx.array], packing: Packing = None) -> mx.array | None:
        """The output for X and the weight's arrays, or None if MLX's product is to give it."""
        if "bias" in self:
            arrays.append(self["bias"])
        x = arrays[0]
        key = (x.shape, x.dtype, arrays[1].shape, len(arrays), packing, mx.default_device().type)
        run = _RUNS.get(key)
        if run is None and key not in _RUNS:
            if len(_RUNS) >= _MOST_REMEMBERED:
                _RUNS.clear()
            run = _RUNS[key] = _bind(packing, arrays)
        if run:
            return run(arrays)[0]
        self._stock_size = x.size
        return None


class AcceleratedLinear(_Routed, nn.Linear):  # type: ignore[misc]
    def __call__(self, x: mx.array) -> mx.array:
        weight = self["weight"]
        if x.size != self._stock_size and (y := self._by_kernel([x, weight])) is not None:
            return y
        return mx.addmm(self["bias"], x, weight.T) if "bias" in self else x @ weight.T


class AcceleratedQuantizedLinear(_Routed, nn.QuantizedLinear):  # type: ignore[misc]
    def __call__(self, x: mx.array) -> mx.array:
        weight, scales, biases = self["weight"], self["scales"], self["biases"]
        if x.size != self._stock_size:
            y = self._by_kernel([x, weight, scales, biases], (self.bits, self.group_size))
            if y is not None:
                return y
        y = mx.quantized_matmul(x, weight, scales, biases, True, self.group_size, self.bits)
        return y + self["bias"] if "bias" in self else y


def _bind(packing: Packing, like: list[mx.array]) -> OnArrays | None:
    """A function of X, the weight's arrays and any bias, or None if MLX's product is the quickest."""

    def called(function: Callable[..., Any], arrays: list[mx.array]) -> Any:
        weight = QuantizedWeight(arrays[1], arrays[2], arrays[3], *packing) if packing else arrays[1]
        biases = arrays[4:] if packing else arrays[2:]
        return function(arrays[0], weight, **({"bias": biases[0]} if biases else {}))

    choice = called(partial(linear.choose, Epilogue.NONE), like)
    if choice.implementation == linear.PLAIN:
        return None
    return specialised(
        lambda arrays: [called(linear.linear, arrays)], lambda arrays: [called(choice.function, arrays)], like
    )


class Int8Linear(nn.Module):  # type: ignore[misc]
    """A linear layer in rotated int8. Its parameters are `codes`, `scales` and any `bias`."""

    group: int
    # By name, since a dtype cannot be copied or pickled with the layer.
    dtype_name: str

    @property
    def weight_dtype(self) -> mx.Dtype:
        """That of the layer which this one replaced, unless `set_dtype` has since converted the scales."""
        dtype: mx.Dtype = self["scales"].dtype
        return getattr(mx, self.dtype_name) if dtype == mx.float32 else dtype

    @property
    def weight(self) -> mx.array:
        """Models read a weight's dtype and shape. Nothing is computed unless they also use its values."""
        return decoded(weight_of(self)).astype(self.weight_dtype)

    def __call__(self, x: Activation) -> mx.array:
        if not isinstance(x, Int8Activation):
            x = x.astype(mx.result_type(x.dtype, self.weight_dtype))
        return linear.linear(x, weight_of(self), bias=self.get("bias"))

    def _extra_repr(self) -> str:
        outputs, inputs = self["codes"].shape
        return f"input_dims={inputs}, output_dims={outputs}, bias={'bias' in self}, group={self.group}"


_ACCELERATED = {
    nn.Linear: AcceleratedLinear,
    nn.QuantizedLinear: AcceleratedQuantizedLinear,
    AcceleratedLinear: AcceleratedLinear,
    AcceleratedQuantizedLinear: AcceleratedQuantizedLinear,
    Int8Linear: Int8Linear,
}


def accelerate(model: nn.Module, int8: bool = False) -> Account:
    """Give each linear layer the quickest form for its shapes, or with `int8` 8-bit weights and activations.

    The layers are changed in place, and keep their paths. Print the result to see what runs where, and why.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"accelerate takes an mlx.nn module, not {type(model).__name__}.")
    uses, left = [], {}
    for path, layer in reversed(model.named_modules()):
        if not isinstance(layer, (nn.Linear, nn.QuantizedLinear, Int8Linear)):
            continue
        if reason := _unreadable(layer):
            left[path] = reason
            continue
        note = _to_int8(layer) if int8 else None
        layer.__class__ = _ACCELERATED[type(layer)]
        uses.append(LayerUse.of(path, weight_of(layer), _dtype_of(layer), note))
    return Account(tuple(uses), left)


def weight_of(layer: nn.Module) -> Weight:
    """A linear layer's weight, as the fused calls take it. The layer may be quantised, or accelerated."""
    if reason := _unreadable(layer):
        raise InputError(f"The fused calls cannot take this layer's weight: {reason}.")
    if isinstance(layer, Int8Linear):
        return Int8Weight(layer["codes"], layer["scales"].astype(mx.float32), layer.group)
    if isinstance(layer, nn.QuantizedLinear):
        return QuantizedWeight(
            layer["weight"], layer["scales"], layer["biases"], layer.bits, layer.group_size
        )
    weight: mx.array = layer["weight"]
    return weight


def _unreadable(layer: nn.Module) -> str | None:
    if type(layer) not in _ACCELERATED:
        return f"{type(layer).__name__} has its own code"
    if isinstance(layer, nn.QuantizedLinear) and layer.mode != "affine":
        return f"its mode is {layer.mode}, and the kernels read affine weights"
    if "weight" not in layer and "codes" not in layer:
        return "it has no weight"
    return None


def _dtype_of(layer: nn.Module) -> mx.Dtype:
    dtype: mx.Dtype = layer.weight_dtype if isinstance(layer, Int8Linear) else decoded(weight_of(layer)).dtype
    return dtype


def _to_int8(layer: nn.Module) -> str | None:
    """Turn a layer into an `Int8Linear`, or say why it stays exact."""
    weight, dtype = weight_of(layer), _dtype_of(layer)
    if isinstance(weight, Int8Weight):
        return None
    if shape_of(weight)[1] % GROUPS[-1]:
        return f"int8 needs a width that is a multiple of {GROUPS[-1]}"
    rounded = Int8Weight.of(decoded(weight))
    # One layer at a time, so that the float32 copies never pile up.
    mx.eval(rounded.codes, rounded.scales)
    for name in ("weight", "scales", "biases"):
        layer.pop(name, None)
    layer.__class__ = Int8Linear
    layer.codes, layer.scales, layer.group = rounded.codes, rounded.scales, rounded.group
    layer.dtype_name = str(dtype).rpartition(".")[2]
    layer.freeze(keys=["codes", "scales"], recurse=False)
    return None
