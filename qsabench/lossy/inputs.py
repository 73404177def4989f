"""A model's inputs under another seed."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from qsabench.arrays import converted, dtype_name, finish, is_array, to_numpy
from qsabench.models.calls import arrays_in, map_arrays
from qsabench.models.load import ModuleWithInputs

# A test for a normal distribution needs some values. With very many, it would notice bfloat16's rounding.
_FEWEST_VALUES, _MOST_VALUES = 20, 2**14
_LEAST_P = 1e-4


def with_inputs_for(loaded: ModuleWithInputs, seed: int) -> ModuleWithInputs:
    """The same weights, with the inputs that the user's function gives under `seed`. Seed 0 is the given one.

    Many such functions seed themselves. So Gaussian noise that comes back unchanged is drawn again here.
    """
    given = loaded.inputs, loaded.keywords
    if not seed:
        inputs, keywords = copy.deepcopy(given)
    else:
        old, random = list[Any](), np.random.default_rng([seed, 1])
        map_arrays(lambda array: old.append(array), given)
        remaining = iter(old)
        inputs, keywords = map_arrays(
            lambda array: _redrawn(array, next(remaining, None), random), loaded.draw(seed)
        )
    finish(arrays_in([inputs, keywords]))
    return replace(loaded, inputs=inputs, keywords=keywords)


def _redrawn(array: Any, given: Any, random: np.random.Generator) -> Any:
    if "float" not in dtype_name(array) or not is_array(given):
        return array
    # Copies are read, since on CUDA reading an array moves it to slower memory.
    values = to_numpy(given * 1)
    if not np.array_equal(to_numpy(array * 1), values) or not _is_noise(values):
        return array
    mean, spread = values.mean(dtype=np.float64), values.std(dtype=np.float64)
    return converted(random.normal(mean, spread, values.shape).astype(np.float32), array)


def _is_noise(values: Any) -> bool:
    """Normally distributed, with no likeness between neighbours, as a schedule or a picture has."""
    # It takes most of a second to import, and most commands never get here.
    from scipy import stats

    sample = values.reshape(-1)[:_MOST_VALUES].astype(np.float64)
    if len(sample) < _FEWEST_VALUES or not np.isfinite(sample).all() or not sample[1:-1].std():
        return False
    tests = stats.normaltest(sample), stats.pearsonr(sample[1:], sample[:-1])
    return all(each.pvalue > _LEAST_P for each in tests)
