"""A kernel as a call for a model: chosen once for a shape, and open to MLX's transforms."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import is_dataclass
from numbers import Number
from typing import Any, NamedTuple, cast

import mlx.core as mx

from qsabench.base.errors import InputError
from qsabench.kernels.dispatch import Choice, Operator
from qsabench.machine.backend import active_backend

OnArrays = Callable[[list[mx.array]], list[mx.array]]


class _Bound(NamedTuple):
    choice: Choice[Callable[..., Any]]
    on_arrays: OnArrays
    output: Hashable


class FusedCall:
    """A call that runs what `choose` gives for its arguments, and that has the derivatives of `definition`.

    Both get the call's arguments: arrays, dataclasses of arrays, and numbers. `choose` gets zeros
    in place of the arrays, and runs once for each of their shapes and dtypes.
    """

    def __init__(
        self,
        operator: Operator[..., Any],
        choose: Callable[..., Choice[Callable[..., Any]]],
        definition: Callable[..., Any],
    ) -> None:
        self._choose, self._definition = choose, definition
        self._bound = operator.once_per_shape(self._bind)

    def choose(self, *args: Any, **options: Any) -> Choice[Callable[..., Any]]:
        arrays: list[mx.array] = []
        return self._bound(_outline((*args, *options.values()), arrays), tuple(options), *arrays).choice

    def __call__(self, *args: Any, **options: Any) -> Any:
        arrays: list[mx.array] = []
        bound = self._bound(_outline((*args, *options.values()), arrays), tuple(options), *arrays)
        return _filled(bound.output, iter(bound.on_arrays(arrays)))

    def _bind(self, outline: Hashable, names: tuple[str, ...], *zeros: mx.array) -> _Bound:
        def called(function: Callable[..., Any], arrays: Sequence[mx.array]) -> Any:
            values = _filled(outline, iter(arrays))
            positional = len(values) - len(names)
            return function(*values[:positional], **dict(zip(names, values[positional:], strict=True)))

        def on_arrays(function: Callable[..., Any]) -> OnArrays:
            return lambda arrays: _arrays_in(called(function, arrays))

        # This computes nothing, but raises the error for arguments that do not fit together.
        output = _outline(called(self._definition, zeros), [])
        choice = called(self._choose, zeros)
        bare = general = on_arrays(choice.function)
        # MLX's own operations have their rules, except that its quantised matmul has none for mx.vmap.
        if not choice.reason or any(map(is_dataclass, _filled(outline, iter(zeros)))):
            general = transformable(bare, on_arrays(self._definition))
        return _Bound(choice, specialised(general, bare, zeros), output)


def specialised(general: OnArrays, special: OnArrays, like: Sequence[mx.array]) -> OnArrays:
    """`general`, except that `special` runs for arrays of these shapes and dtypes outside any transform.

    On a GPU, `special` is compiled, which fuses its elementwise steps and spares the host. A CPU would
    compile C++. MLX replays that graph, and calls Python again only for other arrays or under a transform.
    """
    if active_backend() == "cpu":
        return general
    traced = special
    compiled: OnArrays = mx.compile(lambda arrays: traced(arrays))
    # Zeros of its own, since the caller's arrays may be under a transform.
    compiled([mx.zeros(x.shape, x.dtype) for x in like])
    traced = general
    return compiled


def transformable(function: OnArrays, definition: OnArrays) -> OnArrays:
    """`function`, with `definition` standing in for it under `mx.grad`, `mx.jvp` and `mx.vmap`."""

    def of_floats(arrays: list[mx.array]) -> Callable[..., list[mx.array]]:
        return lambda *floats: _floats(definition(_with_floats(arrays, floats)))

    def vjp(arrays: list[mx.array], cotangents: Any, outputs: Any) -> list[mx.array]:
        pairs = zip(_arrays_in(cotangents), _arrays_in(outputs), strict=True)
        upstream = [cotangent for cotangent, output in pairs if _is_float(output)]
        _, gradients = mx.vjp(of_floats(arrays), _floats(arrays), upstream)
        return _with_floats([mx.zeros_like(x) for x in arrays], gradients)

    def jvp(arrays: list[mx.array], tangents: list[mx.array | None]) -> list[mx.array]:
        given = [
            mx.zeros_like(x) if along is None else along for x, along in zip(arrays, tangents, strict=True)
        ]
        _, changes = mx.jvp(of_floats(arrays), _floats(arrays), _floats(given))
        return _with_floats([mx.zeros_like(y) for y in definition(arrays)], changes)

    def vmap(arrays: list[mx.array], axes: list[int | None]) -> tuple[list[mx.array], list[int]]:
        outputs = mx.vmap(lambda *each: definition(list(each)), in_axes=tuple(axes))(*arrays)
        return outputs, [0] * len(outputs)

    custom = mx.custom_function(function)
    custom.vjp(vjp)
    custom.jvp(jvp)
    custom.vmap(vmap)
    return cast(OnArrays, custom)


def _is_float(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)


def _floats(arrays: Sequence[mx.array]) -> list[mx.array]:
    return list(filter(_is_float, arrays))


def _with_floats(arrays: Sequence[mx.array], floats: Sequence[mx.array]) -> list[mx.array]:
    """The arrays, with the floating-point ones replaced in order."""
    replacements = iter(floats)
    return [next(replacements) if _is_float(x) else x for x in arrays]


def _arrays_in(value: Any) -> list[mx.array]:
    arrays: list[mx.array] = []
    _outline(value, arrays)
    return arrays


def _outline(value: Any, arrays: list[mx.array]) -> Hashable:
    """A value without its arrays, which are appended to `arrays`."""
    if isinstance(value, mx.array):
        arrays.append(value)
        return mx.array
    if isinstance(value, (tuple, list)):
        return (tuple, *[_outline(part, arrays) for part in value])
    if is_dataclass(value):
        kind: Any = type(value)
        return (kind, *[_outline(part, arrays) for part in vars(value).values()])
    if value is None or isinstance(value, (int, float, Number)):
        return value
    raise InputError(
        f"The fused calls take MLX arrays, not {type(value).__name__}. For a layer, pass weight_of(layer)."
    )


def _filled(outline: Any, arrays: Iterator[mx.array]) -> Any:
    """The value that an outline stands for."""
    if outline is mx.array:
        return next(arrays)
    if not isinstance(outline, tuple):
        return outline
    parts = [_filled(part, arrays) for part in outline[1:]]
    return tuple(parts) if outline[0] is tuple else outline[0](*parts)
