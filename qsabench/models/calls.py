"""A model's modules by path, and watching them being called."""

import copy
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from operator import contains, is_
from typing import Any
from unittest import mock

import mlx.core as mx

from qsabench.arrays import dtype_name, is_array, library_of, to_mlx, walk
from qsabench.base.errors import InputError, unknown
from qsabench.models.libraries import array_like
from qsabench.result.warnings import listed

ROOT = "(model)"
submit: Callable[[list[mx.array]], None] = mx.async_eval
# An embedding that is tied to the output layer does that work in `as_linear`.
_METHODS = ("__call__", "as_linear")
_MOST_LISTED = 24


@dataclass(frozen=True)
class ModuleCall:
    path: str
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    method: Callable[..., Any]

    def proceed(self) -> Any:
        return self.method(self.module, *self.args, **self.kwargs)

    def with_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "ModuleCall":
        return replace(self, args=args, kwargs=kwargs)


Around = Callable[[ModuleCall], Any]


@contextmanager
def watching(model: Any, around: Around, unpatched: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Hand each call of `model` and its modules to `around`, which is to proceed with it.

    The modules that it had when `unpatched` keep their paths where a patch has only wrapped them or it.
    """
    modules, unpatched = {ROOT: model, **modules_of(model)}, unpatched or {}
    paths = {id(module): path for path, module in reversed(modules.items())}
    for path, module in unpatched.items():
        if (now := paths.get(id(module))) is None or now.endswith(f".{path}"):
            paths[id(module)] = path
    running: set[tuple[str, str]] = set()

    def watched(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        suffix = "" if name == "__call__" else f".{name}"

        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            # A module may call its base class's method, or the module whose place it took.
            if id(self) not in paths or (key := (paths[id(self)], name)) in running:
                return method(self, *args, **kwargs)
            running.add(key)
            try:
                return around(ModuleCall(paths[id(self)] + suffix, self, args, kwargs, method))
            finally:
                running.remove(key)

        return call

    with ExitStack() as stack:
        for kind in {type(module) for module in (*modules.values(), *unpatched.values())}:
            for name in _METHODS:
                if any(name in vars(base) for base in kind.__mro__):
                    stack.enter_context(mock.patch.object(kind, name, watched(name, getattr(kind, name))))
        yield


def modules_of(model: Any) -> dict[str, Any]:
    """By path, the outermost first, and layers in their order."""

    def order(path: str) -> tuple[int, list[str]]:
        return path.count("."), [part.zfill(9) if part.isdigit() else part for part in path.split(".")]

    found = {path: module for path, module in model.named_modules() if path}
    return {path: found[path] for path in sorted(found, key=order)}


def folded_paths(model: Any, by_size: bool = False) -> dict[str, str]:
    """Each module's path with * for an index, where the module shares its class with a neighbour.

    `by_size` keeps the indices of those whose own weights differ in shape, such as an MLP's two projections.
    """
    modules, folded = modules_of(model), {ROOT: ROOT}
    lists = defaultdict[tuple[str, type], list[object]](list)
    for path, module in modules.items():
        sizes = tuple(each.shape for each in module.values() if by_size and isinstance(each, mx.array))
        lists[path.rpartition(".")[0], type(module)].append(sizes)

    def is_layer(path: str) -> bool:
        parent, _, index = path.rpartition(".")
        if not index.isdigit() or path not in modules:
            return index.isdigit()
        if len(alike := lists[parent, type(modules[path])]) > 1:
            return len(set(alike)) == 1
        return not any(each == parent and kind is not type(modules[path]) for each, kind in lists)

    for path in modules:
        parts = path.split(".")
        folded[path] = ".".join(
            "*" if is_layer(".".join(parts[: at + 1])) else part for at, part in enumerate(parts)
        )
    return folded


def find_modules(model: Any, pattern: str, where: str) -> dict[str, Any]:
    """The modules at a path, which may have * for an index and may lack leading parts if that is clear.

    A path that ends with `:Class` finds only the modules of that class.
    """
    modules, folded = modules_of(model), folded_paths(model)
    pattern, _, kind = pattern.partition(":")
    wanted = pattern.split(".")

    def ends_so(path: str) -> bool:
        names = list(zip(path.split("."), folded[path].split("."), strict=True))[-len(wanted) :]
        return len(names) == len(wanted) and all(map(contains, names, wanted))

    found = list(filter(ends_so, modules))
    found = [path for path in found if path.count(".") == pattern.count(".")] or found
    if not found:
        raise unknown("module", pattern, [*modules, *(folded[path] for path in modules)], where)
    if len({folded[path] for path in found}) > 1:
        raise ambiguous(pattern, found, where)
    kinds = {path: type(modules[path]).__name__ for path in found}
    if kind and kind not in kinds.values():
        raise unknown("class", kind, kinds.values(), where)
    return {path: modules[path] for path in found if kind in ("", kinds[path])}


def ambiguous(pattern: str, paths: Collection[str], where: str) -> InputError:
    names = listed(paths, _MOST_LISTED)
    return InputError(f"{where}: {pattern!r} fits several modules. Give a full path, such as: {names}")


def arrays_in(value: Any, sealed: bool = False) -> list[mx.array]:
    """With `sealed`, objects such as a cache are not opened."""
    return [array for array in walk.arrays_in(value, sealed=sealed) if isinstance(array, mx.array)]


def map_arrays(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change` applied to each array in its tuples, lists, dicts and dataclasses."""
    if is_array(value):
        return change(value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {each.name: getattr(value, each.name) for each in fields(value) if each.init}
        changed = map_arrays(change, parts)
        return value if changed is parts else replace(value, **changed)
    if type(value) in (dict, OrderedDict):
        changed = map_arrays(change, items := list(value.values()))
        return value if changed is items else type(value)(zip(value, changed, strict=True))
    if not isinstance(value, tuple | list):
        return value
    changed = [map_arrays(change, item) for item in value]
    # A model may write to a container that it passes on, so one without changes is not copied.
    if all(map(is_, changed, value)):
        return value
    return getattr(type(value), "_make", type(value))(changed)


def floats_in(value: Any) -> list[mx.array]:
    """The real arrays that `with_floats` replaces, of any library, as MLX's."""
    found: list[mx.array] = []

    def note(array: Any) -> Any:
        if _is_real(array):
            found.append(to_mlx(array))
        return array

    map_arrays(note, value)
    return found


def with_floats(value: Any, arrays: Iterable[mx.array]) -> Any:
    remaining = iter(arrays)
    return map_arrays(lambda old: array_like(old, next(remaining)) if _is_real(old) else old, value)


def _is_real(array: Any) -> bool:
    return "float" in dtype_name(array) and 0 not in array.shape


def has_values(arrays: list[mx.array]) -> bool:
    """Evaluates `arrays`, unless they are placeholders, as inside a compiled function or a `vmap`."""
    try:
        mx.eval(arrays)
    except ValueError:
        return False
    return True


def separate_copy(value: Any) -> Any:
    """A deep copy whose arrays have buffers of their own."""
    return copy.deepcopy(value, {id(array): library_of(array).duplicate(array) for array in arrays_in(value)})
