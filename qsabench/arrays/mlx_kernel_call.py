"""Naming the element for which MLX refused a call of a custom kernel. Its own message does not say."""

import ast
import itertools
import linecache
import operator
import reprlib
import traceback
from collections.abc import Iterator, Sized
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

_SIGNS = ("output_shapes: list[Sequence[int]]", "_kernel] Invalid template argument")
# MLX says this of any value that it cannot make an array of, in a kernel's call or not.
_NO_ARRAY = "received in array initialization"
_RULES = (
    "`inputs` holds arrays and no None, `grid` and `threadgroup` three ints each, `output_shapes` a tuple of "
    "ints for each output, `output_dtypes` MLX's dtypes, and `template` pairs of a name and a value."
)
_REQUIRED = ("inputs", "output_shapes", "output_dtypes", "grid", "threadgroup")
_MOST_FAULTS = 4
_INT_LIMIT = 2**31


def refused_kernel_call(error: BaseException) -> str | None:
    """What is wrong with the arguments, if `error` is MLX's refusal of a `metal_kernel` or `cuda_kernel`."""
    is_sure = any(sign in str(error) for sign in _SIGNS)
    if not isinstance(error, TypeError | ValueError) or not (is_sure or _NO_ARRAY in str(error)):
        return None
    lead = f"{type(error).__name__}: MLX refused the kernel's arguments"
    # The source may be missing, and evaluating it again may raise anything.
    with suppress(Exception):
        positional, given = _arguments(error)
        faults = list(itertools.islice(_faults(positional, given, str(error)), _MOST_FAULTS))
        if faults and (is_sure or "threadgroup" in given):
            return f"{lead}: {'; '.join(faults)}."
    return f"{lead}. Check that {_RULES}\n{error}" if is_sure else None


def _arguments(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The failed call's arguments, evaluated again in its frame.

    A wrapper around every kernel could keep them, but its time would count in every sample.
    """
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    assert last
    frame, place = last.tb_frame, traceback.extract_tb(last)[0]
    span = (place.end_lineno, place.end_colno)
    tree = ast.parse("".join(linecache.getlines(place.filename, frame.f_globals)))
    call = next(
        x for x in ast.walk(tree) if isinstance(x, ast.Call) and (x.end_lineno, x.end_col_offset) == span
    )
    # `partial` collects the arguments without making the call.
    collect = ast.Call(ast.Name("__partial__", ast.Load()), [call.func, *call.args], call.keywords)
    code = compile(ast.fix_missing_locations(ast.Expression(collect)), place.filename, "eval")
    bound = eval(code, {**frame.f_globals, **frame.f_locals, "__partial__": partial})
    while isinstance(inner := bound.func, partial):
        bound = partial(inner.func, *inner.args, *bound.args, **inner.keywords | bound.keywords)
    return bound.args, bound.keywords


def _faults(positional: tuple[Any, ...], given: dict[str, Any], message: str) -> Iterator[str]:
    import mlx.core as mx

    if positional:
        yield "it takes keywords only, such as inputs=[x]"
        return
    signature = message.partition("Invoked with")[0]
    yield from (f"{name} is missing" for name in _REQUIRED if name not in given)
    for name, value in given.items():
        if "__call__" in signature and f" {name}: " not in signature:
            yield f"it has no argument {name}"
        elif name in ("grid", "threadgroup"):
            if not _is_list(value) or len(value) != 3:
                yield _wrong(name, value, "three ints")
            else:
                yield from _ints(name, value)
        elif name in _REQUIRED or (name == "template" and value is not None):
            if _is_list(value):
                for index, item in enumerate(value):
                    yield from _item_faults(name, f"{name}[{index}]", item, mx.Dtype)
            else:
                yield _wrong(name, value, "a list")


def _item_faults(name: str, place: str, item: Any, dtype: type) -> Iterator[str]:
    if name == "inputs" and (item is None or isinstance(item, str | list | tuple | dict)):
        yield _wrong(place, item, "an array or a number")
    elif name == "output_dtypes" and not isinstance(item, dtype):
        yield _wrong(place, item, "one of MLX's dtypes, such as mx.float32")
    elif name == "output_shapes":
        if _is_list(item):
            yield from _ints(place, item)
        else:
            yield _wrong(place, item, "a whole shape, as in output_shapes=[(M, N)]")
    elif name == "template":
        if not (_is_list(item) and len(item) == 2 and isinstance(item[0], str)):
            yield _wrong(place, item, 'a name and a value, such as ("T", mx.float32)')
        elif not (isinstance(item[1], dtype) or (isinstance(item[1], int) and _fits(item[1]))):
            yield _wrong(f"{place}[1]", item[1], "a bool, a Python int under 2**31 or one of MLX's dtypes")


def _ints(name: str, values: Any) -> Iterator[str]:
    for index, value in enumerate(values):
        if not _fits(value):
            wanted = "an int under 2**31" if isinstance(value, Integral) else "an int"
            yield _wrong(f"{name}[{index}]", value, wanted)


def _fits(value: Any) -> bool:
    try:
        return -_INT_LIMIT <= operator.index(value) < _INT_LIMIT
    except (TypeError, ValueError):
        return False


def _is_list(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | dict | set)


def _wrong(place: str, value: object, wanted: str) -> str:
    return f"{place} is {reprlib.repr(value)}, and should be {wanted}"
