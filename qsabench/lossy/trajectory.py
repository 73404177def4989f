"""One run of one side: what it gave at each step, and what that cost."""

import gc
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from qsabench.arrays import finish, is_array, library_of, to_numpy
from qsabench.arrays.walk import Leaves, Place, output_leaves
from qsabench.base.errors import InputError
from qsabench.case.case import MOST_STEPS
from qsabench.checks.failure import users_code
from qsabench.lossy.records import RunCost
from qsabench.lossy.work import Work
from qsabench.models.variant import Variant

Step = dict[str, NDArray[Any]]
_SKETCHED = 256


@dataclass(frozen=True)
class Trajectory:
    """`steps` are on the host, where they take none of a GPU's memory. `result` keeps its own dtypes."""

    steps: list[Step]
    result: Leaves
    cost: RunCost


def run_once(work: Work, variant: Variant, seed: int, who: str) -> Trajectory:
    """The clock stands still while a step's outputs are copied."""
    steps, result, seconds, peak = list[Step](), dict[Place, Any](), 0.0, 0
    with users_code(f"{work.who} of the {who}", (InputError,)):
        running = cast(Generator[Any, None, None], work.start(variant, seed))
        gc.collect()
        mx.synchronize()
        before = mx.get_active_memory()
        with closing(running):
            mx.reset_peak_memory()
            start = time.perf_counter()
            for outputs in running:
                found = output_leaves(outputs, 1 if work.is_loop else len(steps) + 1)
                arrays = {place: leaf for place, leaf in found.items() if is_array(leaf)}
                finish(arrays.values())
                seconds += time.perf_counter() - start
                peak = max(peak, mx.get_peak_memory() - before)
                # A sampler may write to its latents, and on CUDA reading them would move them to the host.
                copies = {place: library_of(array).duplicate(array) for place, array in arrays.items()}
                result = copies if work.is_loop else result | copies
                steps.append({f"output{at.path}": np.array(to_numpy(x)) for at, x in copies.items()})
                if len(steps) > MOST_STEPS:
                    raise InputError(f"The loop yields more than the limit of {MOST_STEPS:,} steps.")
                mx.reset_peak_memory()
                start = time.perf_counter()
            seconds += time.perf_counter() - start
    weights = variant.weight_bytes
    return Trajectory(steps, result, RunCost(1e3 * seconds, peak + weights, weights, _sketch(steps[-1])))


def _sketch(step: Step) -> list[float]:
    flat = [array.reshape(-1) for array in step.values() if array.size]
    picked = [each[np.linspace(0, each.size - 1, min(each.size, _SKETCHED)).astype(int)] for each in flat]
    return [float(value) for each in picked for value in np.nan_to_num(each.real, posinf=0, neginf=0)]
