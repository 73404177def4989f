"""A trial's inputs: noticing when a function changes them, changing them on purpose, and restoring them."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from qsabench.arrays import Array, dtype_name, finish, is_array, is_float, library_of, snapshot
from qsabench.arrays.fingerprint import TypeName, digest_of, fingerprint, summaries
from qsabench.arrays.tree import leaves

# What read-only mappings, overlapping arrays and arrays without arithmetic raise. They are left as they are.
CANNOT_WRITE = (ValueError, TypeError, RuntimeError, AttributeError)
_SIGNS = np.array([-1, 1], np.float32)
_GOLDEN_RATIO = 0.6180339887
# Any other path has a key of free text, which may be private, so a result holds only its digest.
_PLAIN_PATH = re.compile(r"(\[\d+\]|\.\w{1,32})+")


class GuardedInputs:
    """Both sides read these very arrays: separate copies can differ in speed by a tenth.

    Changes are made in place, so that they reach closures and defeat caches keyed on an array's identity.
    """

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tuple(values)
        # A list of numbers appears among the leaves as a new array, and writing to that does no harm.
        self.arrays = list({id(leaf): leaf for _, leaf in leaves(self.values) if is_array(leaf)}.values())
        finish(self.arrays)
        found = summaries(self.values)
        self.hash = self._whole_hash = digest_of(found)
        # Golden records hold `hash`, in which some containers are not taken apart.
        if [path for path, _ in leaves(self.values, sealed=True)] != [path for path, _ in found]:
            self.hash = digest_of(summaries(self.values, sealed=True))
        # A digest for each value tells a changed value from a change in how the values are arranged.
        self.parts = {
            f"inputs{path}" if _PLAIN_PATH.fullmatch(path) else digest_of([path])[:8]: digest_of([each])[:8]
            for path, each in found
            if not isinstance(each, TypeName)
        }
        self._originals = {id(array): snapshot(array) for array in self.arrays}
        self.spoiled = False

    def are_changed(self) -> bool:
        return fingerprint(self.values) != self._whole_hash

    def are_writable(self) -> bool:
        """Whether every array can be changed. Call it only when they hold their own values."""
        return all(try_assign(array, self._originals[id(array)]) for array in self.arrays)

    def restore(self, arrays: Iterable[Array] | None = None) -> None:
        """Put the values back. If that fails, as after a kernel wrote to its input, they are `spoiled`."""
        for array in self.arrays if arrays is None else arrays:
            try_assign(array, self._originals[id(array)])
        try:
            self.spoiled = self.are_changed()
        except RuntimeError:  # After some faults, a GPU refuses all further work.
            self.spoiled = True

    def scale(self, arrays: Iterable[Array], salt: int = 1) -> None:
        """Shrink each column of the float `arrays` by its own factor, which keeps signs, zeros and bounds."""
        for array in filter(is_float, arrays):
            steps = np.arange(1, array.shape[-1] + 1) if array.ndim else np.array(1)
            factors = np.asarray(0.5 + 0.45 * (steps * salt * _GOLDEN_RATIO % 1), np.float32)
            with changing(array):
                try_assign(array, self._originals[id(array)] * library_of(array).like(array, factors))
        finish(self.arrays)

    def jitter(self, step: float, seed: int) -> None:
        """Move each float up or down by the share `step`. Whole numbers may be masks or ids, and stay."""
        generator = np.random.default_rng(seed)
        for array in filter(is_float, self.arrays):
            original, library = self._originals[id(array)], library_of(array)
            with changing(array):
                if "complex" in dtype_name(array) or (library.xp.floor(original) != original).any():
                    change = library.xp.where(library.xp.isfinite(original), original * step, 0)
                    for axis, length in enumerate(array.shape):
                        signs = generator.choice(_SIGNS, (length, *[1] * (array.ndim - axis - 1)))
                        change = change * library.like(array, signs)
                    try_assign(array, original + change)
        finish(self.arrays)

    def shift(self, arrays: Iterable[Array], places: int = 1) -> None:
        """Move the inner elements of `arrays` onwards. Indices stay in range, and offsets sorted."""
        for array in arrays:
            with changing(array):
                flat = self._originals[id(array)].reshape(-1)
                if len(flat) > places + 1:
                    shifted = library_of(array).xp.concatenate(
                        [*[flat[:1]] * places, flat[: -places - 1], flat[-1:]]
                    )
                    try_assign(array, shifted.reshape(array.shape))
        finish(self.arrays)

    def nudge(self, arrays: Iterable[Array]) -> None:
        """Change even what `scale` and `shift` cannot: zeros, and a single or repeated index."""
        for array in arrays:
            original = self._originals[id(array)]
            with changing(array):
                if is_float(array):
                    try_assign(array, abs(original) / 2 + 0.25)
                elif dtype_name(array) == "bool":
                    try_assign(array, ~original)
                else:
                    try_assign(array, original // 2 if (original != 0).any() else original + 1)
        finish(self.arrays)


@contextlib.contextmanager
def changing(array: Array) -> Iterator[None]:
    """A block that computes and assigns new values for `array`, or ends early if that cannot be done."""
    with contextlib.suppress(*CANNOT_WRITE), np.errstate(all="ignore"), library_of(array).working_on(array):
        yield


def try_assign(array: Array, values: Array) -> bool:
    """Write `values` into `array`, if that can be done."""
    try:
        with library_of(array).working_on(array):
            library_of(array).overwrite(array, values)
    except CANNOT_WRITE:
        return False
    return True
