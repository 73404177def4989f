"""The source and grid that MLX would hand to Metal for one call of a kernel."""

from dataclasses import dataclass
from itertools import takewhile

import mlx.core as mx


@dataclass(frozen=True)
class Source:
    """`kernel` is what MLX generates after the header: the signature, the body and the instantiation."""

    name: str
    header: str
    kernel: str


@dataclass(frozen=True)
class Launch:
    source: Source
    input_names: list[str]
    inputs: list[mx.array]
    outputs: list[tuple[tuple[int, ...], mx.Dtype]]
    grid: tuple[int, int, int]
    threadgroup: tuple[int, int, int]
    init_value: float | None
    strided: bool = False


def export(kernel, input_names, header, arguments) -> Launch:
    """Trace a call of a real `mx.fast.metal_kernel`, which needs no Metal."""
    inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in arguments["inputs"]]
    events = []

    def call(*traced):
        return kernel(**arguments | {"inputs": list(traced)})

    # An array given twice would be traced as one input.
    mx.export_function(events.append, call, *[mx.zeros_like(x) for x in inputs])
    (event,) = [event for event in events if event.get("name") == "CustomKernel"]
    # The grid and the threadgroup end the leading scalars. From MLX 0.32.5 on, a hash stands before them.
    name, text, *numbers = takewhile(lambda value: not isinstance(value, list), event["arguments"])
    sizes = numbers[-6:]
    return Launch(
        source=Source(name, header, text.removeprefix(header)),
        input_names=list(input_names),
        inputs=inputs,
        outputs=[(shape, dtype) for _, shape, dtype in event["outputs"]],
        grid=tuple(sizes[:3]),
        threadgroup=tuple(sizes[3:]),
        init_value=arguments.get("init_value"),
    )
