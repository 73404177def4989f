"""The arithmetic and the memory traffic of one call, where its shapes tell them."""

import math
import re
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from qsabench.models.calls import ModuleCall, floats_in
from qsabench.models.functions import is_function

_ATTENTION = re.compile("attention|attn|attend|sdpa", re.IGNORECASE)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


class CallWork(NamedTuple):
    """A call's floating-point operations, and the least bytes that it reads and writes. 0 is unknown."""

    flops: float = 0
    bytes: float = 0


def work_of(call: ModuleCall, returned: Any) -> CallWork:
    """Nothing for a module that has others, whose own time is that of what lies between them."""
    module, inputs, outputs = call.module, floats_in((call.args, call.kwargs)), floats_in(returned)
    if not inputs or not outputs or (not is_function(call) and len(module.modules()) > 1):
        return CallWork()
    moved = sum(array.nbytes for array in (*inputs, *outputs))
    if is_function(call):
        is_attention = _ATTENTION.search(call.path.rpartition(".")[2])
        return _attention(call, inputs, moved) if is_attention else CallWork(0, moved)
    weights = [each for each in module.values() if isinstance(each, mx.array)]
    read, products = moved + sum(each.nbytes for each in weights), 2 * outputs[0].size
    if isinstance(module, nn.Linear | nn.QuantizedLinear) or call.path.endswith(".as_linear"):
        return CallWork(products * inputs[0].shape[-1], read)
    if isinstance(module, _CONVOLUTIONS):
        return CallWork(products * math.prod(module.weight.shape[1:]), read)
    if hasattr(module, "num_experts") and hasattr(module, "input_dims"):
        return CallWork(products * module.input_dims)
    # Another module with a matrix may read any part of it.
    is_elementwise = all(each.ndim < 2 for each in weights)
    is_idle = outputs[0] is inputs[0] or _ATTENTION.search(type(module).__name__)
    return CallWork(0, read) if is_elementwise and not is_idle else CallWork()


def _attention(call: ModuleCall, inputs: list[mx.array], moved: int) -> CallWork:
    """Only for MLX's own order of axes, which mlx-lm's function of the same name has too."""
    if not call.path.endswith(".scaled_dot_product_attention()") or len(inputs) < 3:
        return CallWork()
    q, k, v = inputs[:3]
    if not (q.ndim == k.ndim == v.ndim == 4 and q.shape[-1] == k.shape[-1]):
        return CallWork()
    queries, keys = q.shape[2], k.shape[2]
    pairs = queries * keys
    if any(isinstance(each, str) and each == "causal" for each in (*call.args, *call.kwargs.values())):
        pairs -= queries * (queries - 1) // 2
    return CallWork(2 * q.shape[0] * q.shape[1] * pairs * (q.shape[-1] + v.shape[-1]), moved)
