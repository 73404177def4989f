"""Comparing two sides' gradients under a random upstream gradient, where both have them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qsabench.arrays import Array, by_library, is_array, is_float, library_of
from qsabench.arrays.walk import Role, objects_in
from qsabench.case.case import Candidate, Case, Function
from qsabench.checks.changes import has_one_gradient
from qsabench.checks.failure import Failed
from qsabench.checks.pair import Pair
from qsabench.checks.variations import GRADIENTS
from qsabench.trial.setup import Setup


def check_gradients(pair: Pair, setup: Setup, *, only_asked: bool) -> None:
    """Try the gradients of the arguments that ask for one, as one more edge.

    If none does, all float arrays count that hold free data and were not prepared. That is not so with
    `only_asked`, or under a stated tolerance, where a side may round on purpose, which has no gradient.
    """
    case, values, survey = setup.case, setup.inputs.values, pair.survey
    prepared = {id(setup.inputs.given[place]) for operand in survey.prepared for place in operand.given}
    chosen = [at for at, x in enumerate(values) if is_array(x) and is_float(x) and id(x) not in prepared]
    asking = [at for at in chosen if library_of(values[at]).asks_for_gradient(values[at])]
    if asking or only_asked or pair.judge.tolerance:
        chosen = asking
    else:
        free = (x for x in setup.inputs.operands if x.can_vary and has_one_gradient(x.traits))
        data = {id(setup.inputs.given[place]) for x in free if not x.is_pinned for place in x.given}
        chosen = [at for at in chosen if id(values[at]) in data]
    is_plain = not (pair.control.kind_of_state or pair.candidate.kind_of_state or case.view)
    if not (is_plain and survey.varies and len(by_library(values[at] for at in chosen)) == 1):
        return
    control, candidate = (
        Candidate(partial(_gradients, side.given.fn, chosen, setup.settings.seed))
        for side in pair.sides.values()
    )
    setup = replace(setup, case=Case(control=control, tolerance=pair.judge.tolerance))
    try:
        judge = setup.judge(control)
    except Failed:
        return
    if judge.given.non_finite:
        return
    try:
        outputs = setup.bind("candidate", candidate).first
    except Failed:
        survey.refused.append(GRADIENTS.name)
        return
    survey.checked.append(GRADIENTS.name)
    if (found := judge.compare(replace(judge.given, variation=GRADIENTS), outputs)).problem:
        survey.note_difference(GRADIENTS, found)


def _gradients(fn: Function, chosen: Sequence[int], seed: int, *inputs: Any) -> dict[str, Array]:
    library, random = library_of(inputs[chosen[0]]), np.random.default_rng(seed)

    def floats(*arrays: Array) -> list[Array]:
        given = dict(enumerate(inputs)) | dict(zip(chosen, arrays, strict=True))
        found = objects_in(fn(*given.values()), Role.OUTPUT)
        return [x for x in found if isinstance(x, library.array_type) and "float" in library.dtype_name(x)]

    def upstream(output: Array) -> Array:
        return library.like(output, random.standard_normal(tuple(output.shape), np.float32))

    gradients = library.pulled_back(floats, [inputs[at] for at in chosen], upstream)
    return {f"gradient of inputs[{at}]": gradient for at, gradient in zip(chosen, gradients, strict=True)}
