"""QSA's attention over given selections, beside dense attention over the whole context."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import mlx.core as mx
import numpy as np

import qsabench
from qsabench.kernels.qsa import fast, plain, stock
from qsabench.suites.qsa_race import compiled, fastest
from qsabench.suites.qsa_shapes import RATIO, Shape, as_candidate, grid, working_dtype

HEADS, KEY_HEADS, WIDTH = 24, 2, 256
SCALE = WIDTH**-0.5
SELECTIONS = ("overlapping", "random", "all")
# The share of its blocks that an overlapping row has in common with the row before it.
OVERLAP = 0.9

Attend = Callable[[mx.array, mx.array, mx.array], mx.array]


def _cases(backend: str) -> list[dict[str, int | str]]:
    """One row has no neighbour to overlap with."""
    return [
        {**point, "selection": selection}
        for point in grid(backend)
        for selection in SELECTIONS
        if (point["rows"], selection) != (1, "overlapping")
    ]


@qsabench.benchmark("qsa-attention", cases=_cases)
def qsa_attention(
    backend: str, rows: int, context: int, selection: str, topk: int | None = None
) -> qsabench.Case:
    """Each side gets the selection in its own layout, made outside the clock.

    `selection="all"` is plain causal attention. It computes something else, so it has only itself to race.
    """
    shape, dtype = Shape.checked(backend, rows, context, topk), working_dtype(backend)
    if selection not in SELECTIONS:
        raise qsabench.InputError(f"selection should be one of {', '.join(SELECTIONS)}, not {selection!r}.")

    def inputs() -> list[mx.array]:
        sizes = [(rows, HEADS, WIDTH), *2 * [(KEY_HEADS, context, WIDTH)]]
        return [mx.random.normal(size).astype(dtype) for size in sizes]

    ends = np.arange(shape.pos, context) + 1
    tokens = ends if selection == "all" else np.minimum(ends // RATIO, shape.kept) * RATIO + ends % RATIO
    case = qsabench.Case(
        inputs=inputs,
        control=qsabench.Deferred(partial(_dense, shape)),
        flops=4 * HEADS * WIDTH * int(tokens.sum()),
    )
    if selection == "all":
        return case
    paths = _Paths(shape, cache(partial(draw_blocks, shape, selection == "overlapping")))
    return replace(
        case,
        control=qsabench.Deferred(paths.best),
        candidates={
            "gather_rows": qsabench.Deferred(paths.gathered),
            "dense_mask": qsabench.Deferred(paths.masked),
            "compiled": qsabench.Deferred(paths.compiled),
            "fused": qsabench.Deferred(paths.fused),
        },
    )


def draw_blocks(shape: Shape, overlapping: bool) -> fast.Blocks:
    """Ids and valid as `top_blocks` lays them out, spread evenly over what each row sees."""
    generator = np.random.default_rng(np.random.randint(2**31))
    ids = np.zeros((shape.rows, shape.kept), np.int32)
    # The blocks that a row sees come first, and among them the ones that it keeps.
    order = np.arange(shape.blocks)
    seen = (np.arange(shape.pos, shape.context) + 1) // RATIO
    generator.shuffle(order[: seen[0]])
    for row, visible in enumerate(seen.tolist()):
        kept = min(shape.kept, visible)
        if overlapping:
            count = min(round(kept * (1 - OVERLAP)), visible - kept)
            old = generator.choice(kept, count, replace=False)
            new = kept + generator.choice(visible - kept, count, replace=False)
            order[old], order[new] = order[new], order[old]
        ids[row, :kept] = np.sort(
            order[:kept] if overlapping else generator.choice(visible, kept, replace=False)
        )
    return mx.array(ids), mx.arange(shape.kept) < plain.complete_blocks(shape.rows, shape.pos, RATIO)


class _Paths:
    """The ways to attend over one selection. A stock lane is built once, in its faster form."""

    def __init__(self, shape: Shape, blocks: Callable[[], fast.Blocks]) -> None:
        self._shape, self._blocks = shape, blocks
        self._built: dict[str, qsabench.Candidate] = {}

    def gathered(self, *inputs: mx.array) -> qsabench.Candidate:
        if "gathered" not in self._built:
            tokens = stock.Tokens.of(*self._blocks(), self._shape.pos, RATIO)
            mx.eval(tokens.ids, tokens.valid)
            self._built["gathered"] = _best_form("gathered rows", stock.attend_gathered, tokens, inputs)
        return self._built["gathered"]

    def masked(self, *inputs: mx.array) -> qsabench.Candidate:
        if "masked" not in self._built:
            mask = stock.mask_of(*self._blocks(), self._shape.pos, RATIO)
            mx.eval(mask)
            self._built["masked"] = _best_form("dense mask", stock.attend_masked, mask, inputs)
        return self._built["masked"]

    def compiled(self, *inputs: mx.array) -> qsabench.Candidate:
        return compiled(self._better_lane(inputs))

    def best(self, *inputs: mx.array) -> qsabench.Candidate:
        return fastest([self._better_lane(inputs), self.compiled(*inputs)], inputs)

    def _better_lane(self, inputs: Sequence[mx.array]) -> qsabench.Candidate:
        if "better" not in self._built:
            self._built["better"] = fastest([self.gathered(*inputs), self.masked(*inputs)], inputs)
        return self._built["better"]

    def fused(self, *inputs: mx.array) -> qsabench.Candidate:
        rest = (*self._blocks(), self._shape.pos, RATIO, SCALE)
        choice = fast.choose("attend", *inputs, *rest)
        return as_candidate(lambda q, keys, values: choice.function(q, keys, values, *rest), choice)


def _dense(shape: Shape, *inputs: mx.array) -> qsabench.Candidate:
    mask = plain.causal_mask(shape.rows, shape.context, shape.pos) if shape.rows > 1 else None
    mx.eval(mask)
    return _best_form("dense causal attention", stock.attend_masked, mask, inputs)


def _best_form(
    lane: str, attend: Callable[..., mx.array], layout: object, inputs: Sequence[mx.array]
) -> qsabench.Candidate:
    def bound(form: stock.AttentionForm) -> Attend:
        return lambda q, keys, values: attend(form, q, keys, values, layout, SCALE)

    forms = stock.FORMS.items()
    return fastest(
        [qsabench.Candidate(bound(form), implementation=f"{lane}, {name}") for name, form in forms], inputs
    )
