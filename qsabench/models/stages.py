"""Running a model in stages, which end at its layers, so that it can go on from each with other values."""

import string
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import mlx.core as mx

from qsabench.models.calls import ROOT, Around, ModuleCall, floats_in, has_values, modules_of, with_floats


class StageEnd(NamedTuple):
    """The end of a stage: a layer's path, how often it was called before, and which side of that call."""

    path: str
    call: int
    is_input: bool = False

    def described(self, kind: str) -> str:
        if self.path == ROOT:
            return "the output"
        return f"the input of {self.path} ({kind})" if self.is_input else f"{self.path} ({kind})"


END = StageEnd(ROOT, 0)


@dataclass(frozen=True)
class Reached:
    """The floats at a `place`, and those that the layer was `given`."""

    place: StageEnd
    kind: str
    arrays: list[mx.array]
    given: Sequence[mx.array] = ()


# It gives the arrays to go on with.
AtPlace = Callable[[Reached], list[mx.array]]


def layers_of(model: Any) -> list[str]:
    """The paths of the outermost numbered modules that have modules of their own, such as `blocks.3`."""
    modules = modules_of(model)
    holders = {path[:at] for path in modules for at, letter in enumerate(path) if letter == "."}
    rows = defaultdict[tuple[str, type], list[str]](list)
    for path, module in modules.items():
        if path in holders and path[-1].isdigit():
            rows[path.rstrip(string.digits), type(module)].append(path)
    repeated = [path for paths in rows.values() if len(paths) > 1 for path in paths]
    # One that has no like, such as an encoder in a Sequential, is a layer only if it holds none.
    single = [paths[0] for (name, _), paths in rows.items() if len(paths) == 1 and name.endswith(".")]
    found = repeated + [path for path in single if not any(is_inside(each, path) for each in repeated)]
    outermost: list[str] = []
    for path in sorted(found, key=lambda path: path.split(".")):
        if not (outermost and is_inside(path, outermost[-1])):
            outermost.append(path)
    return outermost


def is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.")


def under_old_names(old: Sequence[str], model: Any, around: Around) -> Around:
    """Where `model` has as many new layers as it lacks of the `old`, those get their paths, in call order."""
    modules = modules_of(model)
    gone, new = [path for path in old if path not in modules], set(layers_of(model)) - set(old)
    if not gone or len(gone) != len(new):
        return around
    names: dict[str, str] = {}

    def renaming(call: ModuleCall) -> Any:
        if call.path in new and call.path not in names:
            names[call.path] = gone[len(names)]
        for name, path in names.items():
            if call.path == name or is_inside(call.path, name):
                return around(replace(call, path=path + call.path.removeprefix(name)))
        return around(call)

    return renaming


def in_stages(layers: Collection[str], at_place: AtPlace, inner: Around = ModuleCall.proceed) -> Around:
    """Stops at each layer's outputs, and at its first input if that is not what the last layer gave.

    `inner` makes every module's call. Layers that run inside a compiled function or a `vmap` are passed by.
    """
    counts, last = Counter[str](), list[mx.array]()

    def around(call: ModuleCall) -> Any:
        if call.path not in layers or not has_values(given := floats_in((call.args, call.kwargs))):
            return inner(call)
        number, kind = counts[call.path], type(call.module).__name__
        counts[call.path] += 1
        if given and not any(given[0] is array for array in last):
            given[:1] = at_place(Reached(StageEnd(call.path, number, is_input=True), kind, given[:1]))
            call = call.with_arguments(*with_floats((call.args, call.kwargs), given))
        returned = inner(call)
        if not has_values(arrays := floats_in(returned)):
            return returned
        last[:] = at_place(Reached(StageEnd(call.path, number), kind, arrays, given))
        return with_floats(returned, last)

    return around
