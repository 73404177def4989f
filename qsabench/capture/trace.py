"""Watching one call of a block: its linear layers and MLX's fast norm, RoPE and attention."""

import copy
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

import mlx.core as mx

# MLX's functions carry no signature, so their positional parameters are named here.
_FAST = {
    "rms_norm": ("x", "weight", "eps"),
    "rope": ("a", "dims"),
    "scaled_dot_product_attention": ("q", "k", "v"),
}


@dataclass(frozen=True, eq=False)
class TracedCall:
    """`kind` is "linear" or the name of a function in `mx.fast`."""

    kind: str
    arguments: dict[str, Any]
    output: mx.array


def trace(run: Callable[[], object]) -> list[TracedCall]:
    """The calls that `run` makes, in order."""
    import mlx.nn as nn

    calls: list[TracedCall] = []

    def watched(kind: str, original: Callable[..., mx.array], names: tuple[str, ...]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> mx.array:
            output = original(*args, **kwargs)
            arguments = dict(zip(names, args, strict=False)) | kwargs
            # Fresh handles, because the block may go on to update these arrays in place.
            kept = {k: copy.copy(v) if isinstance(v, mx.array) else v for k, v in arguments.items()}
            calls.append(TracedCall(kind, kept, copy.copy(output)))
            return output

        return wrapper

    with ExitStack() as stack:
        for kind, names in _FAST.items():
            stack.enter_context(
                mock.patch.object(mx.fast, kind, watched(kind, getattr(mx.fast, kind), names))
            )
        for layer in (nn.Linear, nn.QuantizedLinear):
            wrapper = watched("linear", layer.__call__, ("layer", "x"))
            stack.enter_context(mock.patch.object(layer, "__call__", wrapper))
        # Inside a compiled function the arguments would be placeholders without values.
        if "MLX_DISABLE_COMPILE" not in os.environ:
            mx.disable_compile()
            stack.callback(mx.enable_compile)
        run()
    return calls
