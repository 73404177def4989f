"""Finding the first module that gets good inputs and gives a bad output.

One model's calls are recorded. The other goes on from each call with the first one's outputs, so each
module's error is its own.
"""

import math
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx

from qsabench.arrays import dtype_name, is_array, to_mlx
from qsabench.arrays.mlx_compile import uncompiled
from qsabench.models.calls import Around, ModuleCall, floats_in, has_values, with_floats
from qsabench.models.layouts import nearest_layout
from qsabench.models.matching import Key, SeenCall, matched
from qsabench.models.rounding import rounding_step
from qsabench.models.shelf import Shelved, scratch, shelve

# It runs a model, and hands its modules' calls to the function that it is given.
Runner = Callable[[Around], object]

# A module's own error is beyond rounding from this many rounding steps on.
_STEPS = {"float32": 1, "float16": 4, "bfloat16": 4}
# A large input, such as a timestep of 999, has an error of this share of itself, which a sine passes on.
_FLOAT32_GAP, _MOST_PASSED_ON = 2**-23, 2**-10
# The rms of an input that is small enough to show a norm's epsilon, and whose square float16 still holds.
_SMALL = 2**-7
# Another epsilon moves the output for such an input by more than this share.
_LEAST_FAINT = 2**-10
_MOST_BYTES = 2**33
_MOST_NAMED = 3


@dataclass(frozen=True)
class ModuleError:
    """A `call` whose own code is off by `error`. That showed in its output, or in the input of `child`.

    One that `is_faint` showed only on a smaller input, as a norm's epsilon does.
    """

    call: SeenCall
    original: SeenCall | None
    error: float
    limit: float
    child: SeenCall | None = None
    is_faint: bool = False

    def __str__(self) -> str:
        text = self.call.name
        if self.original and self.original.key[0] != self.call.key[0]:
            text += f", for {self.original.key[0]}"
        if self.child:
            text += f", in what it gives to {self.child.key[0]}"
        if self.error < 0.99:
            text += f", by {100 * self.error:.2g}% of its size"
        return f"{text} on a small input, as with another epsilon" if self.is_faint else text


class ModuleComparison:
    """Each module of the model that `run` runs, against its like in the `original`."""

    def __init__(self, original: Runner, run: Runner) -> None:
        self.found: list[ModuleError] = []
        with uncompiled(), tempfile.TemporaryDirectory(dir=scratch()) as folder:
            self._originals = _listed(original, Path(folder))
            self._pairs = matched(_listed(run), self._originals)
            self._counts, self._running = Counter[str](), list[SeenCall]()
            run(self._following)

    @property
    def compared(self) -> int:
        return sum(bool(call.outputs) for call in self._pairs.values())

    @property
    def left_out(self) -> int:
        """How many calls came after the limit on what is kept."""
        return sum(bool(call.sizes) and not call.outputs for call in self._pairs.values())

    def beyond_rounding(self) -> list[ModuleError]:
        return [each for each in self.found if each.error > each.limit]

    def no_longer_called(self, divergence: ModuleError) -> list[str]:
        taken = set(self._pairs.values())
        children = divergence.original.children if divergence.original else []
        return list(dict.fromkeys(each.key[0] for each in children if each not in taken))[:_MOST_NAMED]

    def _following(self, call: ModuleCall) -> Any:
        if not has_values(given := floats_in((call.args, call.kwargs))):
            return call.proceed()
        seen = SeenCall(_next_key(self._counts, call), call.module)
        original = self._pairs.get(seen.key)
        errors = [_nearest(original.inputs, array) for array in given] if original else []
        error, limit = max(filter(None, errors), key=_excess, default=(0.0, 1.0))
        if original and any(original.numbers.get(key, each) != each for key, each in _numbers(call).items()):
            error, limit = math.inf, 0.0
        if error and self._running:
            parent = self._running[-1]
            self.found.append(ModuleError(parent, self._pairs.get(parent.key), error, limit, seen))
        self._running.append(seen)
        returned = call.proceed()
        self._running.pop()
        if not original or not original.outputs:
            return returned
        outputs, found = floats_in(returned), []
        for at, (stored, array) in enumerate(zip(original.outputs, outputs, strict=False)):
            if near := nearest_layout(expected := stored.load(), array):
                outputs[at] = near[0].of(expected)
                own_limit = max(_limit(stored, array), _passed_on(call, expected))
                found.append(ModuleError(seen, original, near[1], own_limit))
        if error <= limit:
            self.found += [each for each in found if each.error]
            if all(each.error <= each.limit for each in found):
                self._try_a_small_input(call, seen, original)
        return with_floats(returned, outputs)

    def _try_a_small_input(self, call: ModuleCall, seen: SeenCall, original: SeenCall) -> None:
        if not original.on_a_small_input or (small := _on_a_small_input(call)) is None:
            return
        if (near := _nearest([original.on_a_small_input], small)) and near[0] > max(near[1], _LEAST_FAINT):
            self.found.append(ModuleError(seen, original, *near, is_faint=True))


def _listed(run: Runner, folder: Path | None = None) -> list[SeenCall]:
    """The calls in the order in which they end. With a `folder`, their floats are kept there."""
    calls, running, counts, room = list[SeenCall](), list[SeenCall](), Counter[str](), _MOST_BYTES

    def around(call: ModuleCall) -> Any:
        nonlocal room
        if not has_values(given := floats_in((call.args, call.kwargs))):
            return call.proceed()
        seen = SeenCall(_next_key(counts, call), call.module, numbers=_numbers(call))
        if running:
            running[-1].children.append(seen)
        # The inputs come first, since a module may write to them.
        if folder and room > 0:
            seen.inputs = [shelve(array, folder) for array in given]
        running.append(seen)
        outputs = floats_in(returned := call.proceed())
        calls.append(running.pop())
        seen.sizes, seen.passes_on = (
            tuple(each.size for each in outputs),
            any(returned is x for x in call.args),
        )
        if folder and room > 0 and has_values(outputs):
            seen.outputs = [shelve(array, folder) for array in outputs]
            if (small := _on_a_small_input(call)) is not None:
                seen.on_a_small_input = shelve(small, folder)
            room -= sum(array.nbytes for array in (*given, *outputs))
        return returned

    run(around)
    return calls


def _next_key(counts: Counter[str], call: ModuleCall) -> Key:
    counts[call.path] += 1
    return call.path, counts[call.path] - 1


def _on_a_small_input(call: ModuleCall) -> mx.array | None:
    """The output of a norm, unless it keeps statistics, for its input scaled down by a power of two."""
    kind, given = type(call.module).__name__.lower(), floats_in(call.args)
    if "norm" not in kind or "batch" in kind or len(given) != 1 or len(list(call.module.modules())) > 1:
        return None
    if not _SMALL < (size := _rms(given[0])) < math.inf:
        return None
    scale = 2.0 ** round(math.log2(_SMALL / size))
    returned = call.with_arguments(with_floats(call.args, [given[0] * scale]), call.kwargs).proceed()
    return next(iter(floats_in(returned)), None)


def _rms(array: mx.array) -> float:
    return float(mx.sqrt(mx.square(array.astype(mx.float32)).mean()))


def _numbers(call: ModuleCall) -> dict[int | str, int]:
    given: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    return {key: value for key, value in given if type(value) is int}


def _nearest(stored: list[Shelved], array: mx.array) -> tuple[float, float] | None:
    """The error of `array` against the nearest of the original's inputs, in any order, and its limit."""
    found = [
        (near[1], _limit(each, array)) for each in stored if (near := nearest_layout(each.load(), array))
    ]
    return min(found, default=None)


def _excess(error_and_limit: tuple[float, float]) -> float:
    error, limit = error_and_limit
    return error - limit


def _limit(stored: Shelved, array: mx.array) -> float:
    return max(_STEPS.get(name, 1) * rounding_step(name) for name in (stored.dtype, dtype_name(array)))


def _passed_on(call: ModuleCall, output: mx.array) -> float:
    """The share of `output` by which the last bit of the call's largest input can move it."""
    inputs = [
        to_mlx(each) for each in (*call.args, *call.kwargs.values()) if is_array(each) and 0 not in each.shape
    ]
    largest = max((float(mx.where(mx.isfinite(each), mx.abs(each), 0).max()) for each in inputs), default=0.0)
    size = _rms(output)
    return min(_FLOAT32_GAP * largest / size, _MOST_PASSED_ON) if size > 0 else 0.0
