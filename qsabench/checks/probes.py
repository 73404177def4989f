"""How far rounding alone moves the control: its outputs when each float that it reads moves by one step."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import accumulate

import numpy as np

from qsabench.arrays import Array, bytes_of, converted, finish, is_array, is_float, library_of, snapshot
from qsabench.arrays.walk import Leaves, Role, arrays_in
from qsabench.arrays.writing import CANNOT_WRITE, overwritten
from qsabench.checks.attempts import Attempts, Refused
from qsabench.checks.inputs import GuardedInputs
from qsabench.checks.local import Probes
from qsabench.checks.precision import coarsest, precision_of
from qsabench.checks.side import BoundSide
from qsabench.checks.structure import other_structure
from qsabench.checks.traits import noise_like, working_values
from qsabench.checks.variations import GIVEN, Variation

_PROBES = 3
# Where the outputs hold choices, such as ids, exact ties must fall in many ways, which takes a larger step.
_TIE_STEP = 2**-16
# Of the weights that the control holds, the smallest are moved, up to this many bytes.
_MOST_HELD_BYTES = 2**30


def probes_of(
    control: BoundSide, inputs: GuardedInputs, variation: Variation, expected: Leaves, attempts: Attempts
) -> Probes:
    """Call it while the inputs are those of `variation`, on which the control gave `expected`."""
    # A finer step than an output's own would show nothing but that output's rounding.
    step = max(
        coarsest(inputs.arrays).step, *(precision_of(x).step for x in expected.values() if is_array(x))
    )
    if variation is not GIVEN and not all(map(is_float, filter(is_array, expected.values()))):
        step = max(step, _TIE_STEP)
    outputs = []
    # A control may refuse such values, and then nothing is learned.
    with suppress(Refused):
        weights = [(array, array) for array in _held_weights(control, inputs, variation, attempts, step)]
        for seed in range(_PROBES):
            random, current = np.random.default_rng(seed), inputs.current()
            read = [(array, inputs.original(at)) for at, array in current.items() if at in inputs.given]
            with inputs.mending(current), _moved(step, random, read + weights):
                found = attempts.run(control, variation, partial(_state_moved, step, random))
            if not other_structure(expected, found):
                outputs.append(found)
    return Probes(outputs, step)


def _held_weights(
    control: BoundSide, inputs: GuardedInputs, variation: Variation, attempts: Attempts, step: float
) -> list[Array]:
    """None of them if a call replaces any, since it might keep copies of the moved ones."""
    given = set(map(id, inputs.current().values()))
    floats = [x for x in arrays_in(control.fn, Role.HELD) if id(x) not in given and is_float(x)]
    # A much coarser weight, such as one of 8 bits, would round back to its own value.
    if not (held := [x for x in floats if precision_of(x).step <= 4 * step]):
        return []
    attempts.run(control, variation)
    if not set(map(id, floats)) <= set(map(id, arrays_in(control.fn, Role.HELD))):
        return []
    held = sorted((x for x in held if not library_of(x).unstarted_work(x)), key=lambda x: bytes_of([x]))
    totals = accumulate(bytes_of([array]) for array in held)
    return [array for array, total in zip(held, totals, strict=True) if total <= _MOST_HELD_BYTES]


@contextmanager
def _moved(step: float, random: np.random.Generator, arrays: Sequence[tuple[Array, Array]]) -> Iterator[None]:
    """A block in which each array is moved. It comes with the values that it was given by the benchmark."""
    changes = []
    for array, given in {id(array): (array, given) for array, given in arrays if is_float(array)}.values():
        with suppress(*CANNOT_WRITE), np.errstate(all="ignore"), library_of(array).working_on(array):
            if (new := _jittered(array, given, step, random)) is not None:
                finish([new])
                changes.append((array, new, snapshot(array)))
    with overwritten(changes):
        yield


def _state_moved(
    step: float, random: np.random.Generator, arrays: list[Array]
) -> AbstractContextManager[None]:
    return _moved(step, random, [(array, array) for array in arrays])


def _jittered(array: Array, given: Array, step: float, random: np.random.Generator) -> Array | None:
    """Each value up or down by the share `step`. Whole numbers may be masks or ids, and stay."""
    (x, library), before = working_values(array), working_values(given)[0]
    xp = library.xp
    if "complex" not in str(x.dtype) and not (xp.floor(before) != before).any():
        return None
    # Zeros that were put in its place are ties, which the size of the given values breaks.
    move = xp.where(x == 0, before, x) * step
    move = xp.where(xp.isfinite(move), move, 0)
    shares = 2 * noise_like(x, library, random) - 1
    moved = x + move * (shares if step == _TIE_STEP else xp.sign(shares))
    return converted(moved.reshape(array.shape), array)
