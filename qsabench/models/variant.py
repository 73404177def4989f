"""One side of a comparison: the stock model, or a twin of it after a patch."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import getitem
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from qsabench.arrays import walk
from qsabench.base.errors import InputError
from qsabench.checks.failure import fail
from qsabench.importing.file import import_file
from qsabench.machine.backend import device_info
from qsabench.machine.memory import total_memory
from qsabench.models.calls import Around, arrays_in, find_modules, modules_of, watching
from qsabench.models.edits import Edits
from qsabench.models.libraries import is_torch, weights_of
from qsabench.models.load import LanguageModel, Loaded

Patch = Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Variant:
    """A model, which is only itself while its `edits` are in force, and its modules before any patch."""

    model: Any
    edits: Edits = field(default_factory=Edits)
    unpatched: Mapping[str, Any] = field(default_factory=dict)
    around: Around | None = None
    # It makes each call of a model that takes its inputs, or gives its outputs, in another form.
    adapter: Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.edits, watching(self.model, self.around, self.unpatched) if self.around else nullcontext():
            return self.adapter(self.model, args, kwargs) if self.adapter else self.model(*args, **kwargs)

    def watched(self, around: Around) -> "Variant":
        """The same model, whose modules' calls go to `around`."""
        return replace(self, around=around)

    def new_cache(self, batch: int = 1) -> list[Any]:
        """An empty cache. mlx-lm makes a batch's by merging those of its prompts."""
        from mlx_lm.models.cache import make_prompt_cache

        with self.edits:
            caches = [list(make_prompt_cache(self.model)) for _ in range(batch)]
            if batch == 1:
                return caches[0]
            return [layer[0].merge(list(layer)) for layer in zip(*caches, strict=True)]

    def can_batch(self) -> bool:
        return all(hasattr(each, "merge") for each in self.new_cache())

    def weights(self) -> list[Any]:
        """The model's arrays, including those that only a closure holds."""
        if is_torch(self.model):
            return weights_of(self.model)
        found = [*arrays_in(self.model), *walk.arrays_in(self.model, walk.Role.HELD)]
        return list({id(each): each for each in found if isinstance(each, mx.array)}.values())

    @property
    def weight_bytes(self) -> int:
        return sum(each.nbytes for each in self.weights())


class StandIn(nn.Module):  # type: ignore[misc]
    """A plain function in a module's place. It has that module's children and attributes."""

    def __init__(self, module: Any, function: Callable[..., Any]) -> None:
        super().__init__()
        dict.update(self, module)
        self.__dict__.update(_module=module, _function=function)

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else getattr(self.__getattribute__("_module"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def replace_modules(model: Any, path: str, replacement: Patch) -> None:
    """Put `replacement(module)` in the place of each module at `path`, such as `layers.*.mlp`.

    It may return a module or a function, or change the module and return nothing.
    """
    for place, module in find_modules(model, path, "replace_modules").items():
        *parents, last = (int(part) if part.isdigit() else part for part in place.split("."))
        reduce(getitem, parents, model)[last] = _as_module(module, replacement(module))


def check_memory(*models: Loaded) -> None:
    """Before any weight is read."""
    needed, total = sum(Variant(each.model).weight_bytes for each in models), total_memory()
    if needed > total:
        raise InputError(
            f"The weights of {' and '.join(each.name for each in models)} take {needed / 1e9:,.1f} GB, and "
            f"this device has {total / 1e9:,.1f} GB of memory. Use a smaller or a quantised model."
        )


def stock(loaded: Loaded) -> Variant:
    # On a Mac, mlx-lm pins its memory while it generates. A large model is far slower without that.
    if isinstance(loaded, LanguageModel) and (size := device_info().get("max_recommended_working_set_size")):
        mx.set_wired_limit(size)
    mx.eval(arrays_in(loaded.model))
    return Variant(loaded.model)


def patched(loaded: Loaded, patch: Patch) -> Variant:
    """It shares the weights that `patch` leaves alone."""
    stock(loaded)
    twin, edits = loaded.twin(), Edits()
    unpatched = modules_of(twin)
    with edits.recording({type(module) for module in twin.modules()}):
        variant = Variant(_as_module(twin, patch(twin)), edits, unpatched)
    mx.eval(variant.weights())
    return variant


def patch_in(file: str) -> Patch:
    """The file is imported as part of the patch, since importing it may already edit something."""

    def apply(model: Any, /, **keywords: Any) -> Any:
        try:
            module = import_file(file, keep=False)
        except InputError as error:
            raise fail("error", str(error)) from None
        if not callable(patch := getattr(module, "patch", None)):
            raise fail("error", f"{file} has no function `patch`. Add `def patch(model):` to it.")
        return patch(model, **keywords)

    return apply


def _as_module(original: Any, returned: Any) -> Any:
    if returned is None or isinstance(returned, nn.Module):
        return original if returned is None else returned
    if not callable(returned):
        raise fail("error", f"The patch returned {type(returned).__name__}. Return a module, or nothing.")
    return StandIn(original, returned)
