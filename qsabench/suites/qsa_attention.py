"""QSA's attention over given selections, beside dense attention over the whole context."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import mlx.core as mx
import numpy as np

import qsabench
from qsabench.kernels.qsa import fast, plain, stock
from qsabench.kernels.qsa.parts import Blocks
from qsabench.machine.memory import shortage
from qsabench.suites.qsa_shapes import RATIO, Shape, as_candidate, grid, require_memory, working_dtype

HEADS, KEY_HEADS, WIDTH = 24, 2, 256
SCALE = WIDTH**-0.5
SELECTIONS = ("overlapping", "random", "all")
# The share of its blocks that an overlapping row has in common with the row before it.
OVERLAP = 0.9

# The stock ways to attend over a selection: each one's variant, and how its implementations begin.
_LANES = {"gather_rows": "gathered rows", "dense_mask": "dense mask"}
_COMPILED = ", under mx.compile"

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
    case = partial(qsabench.Case, inputs=inputs, flops=4 * HEADS * WIDTH * int(tokens.sum()))
    needs = peak_bytes(shape, dtype)
    if selection == "all":
        causal = cache(lambda: plain.causal_mask(rows, context, shape.pos) if rows > 1 else None)
        dense = _forms("dense causal attention", stock.attend_masked, causal, needs["dense_mask"])
        return case(control=qsabench.Fastest(dense))

    blocks = cache(partial(draw_blocks, shape, selection == "overlapping"))
    gathered = cache(lambda: stock.Tokens.of(*blocks(), shape.pos, RATIO))
    mask = cache(lambda: stock.mask_of(*blocks(), shape.pos, RATIO))
    eager = _forms(_LANES["gather_rows"], stock.attend_gathered, gathered, needs["gather_rows"])
    eager |= _forms(_LANES["dense_mask"], stock.attend_masked, mask, needs["dense_mask"])
    compiled = {name + _COMPILED: qsabench.Deferred(partial(_compiled, path)) for name, path in eager.items()}
    control = qsabench.Fastest(eager | compiled)

    def best(paths: dict[str, qsabench.Deferred], lanes: list[str], *inputs: mx.array) -> qsabench.Candidate:
        require_memory(min(needs[lane] for lane in lanes))
        starts = tuple(_LANES[lane] for lane in lanes if not shortage(needs[lane]))
        name = next(name for name in control.ranking if name in paths and name.startswith(starts))
        attend = cast(Attend, paths[name].build(*inputs))
        return qsabench.Candidate(attend, implementation=name, same_as_control=name == control.ranking[0])

    def fused(*inputs: mx.array) -> qsabench.Candidate:
        rest = (*blocks(), shape.pos, RATIO, SCALE)
        choice = fast.choose("attend", *inputs, *rest)
        candidate = as_candidate(lambda q, keys, values: choice.function(q, keys, values, *rest), choice)
        # A control that could not try every form may be slower than stock MLX on a larger GPU.
        untried = [
            f"The control did not try the {name}, for lack of memory."
            for lane, name in _LANES.items()
            if shortage(needs[lane])
        ]
        return replace(candidate, warning=" ".join(filter(None, [candidate.warning, *untried])) or None)

    builds = {lane: partial(best, eager, [lane]) for lane in _LANES}
    builds |= {"compiled": partial(best, compiled, list(_LANES)), "fused": partial(fused)}
    return case(
        control=control, candidates={name: qsabench.Deferred(build) for name, build in builds.items()}
    )


def peak_bytes(shape: Shape, dtype: mx.Dtype) -> dict[str, float]:
    """What each stock lane may hold at once. MLX can have all of a call's tiles in flight together.

    On an H100 the peaks are 2.04 times the gathered keys and values, and up to 1.1 times the logits.
    """
    vector = WIDTH * dtype.size
    operands = 2 * (shape.rows * HEADS + KEY_HEADS * shape.context) * vector
    gathered = 2 * shape.rows * KEY_HEADS * (shape.kept + 1) * RATIO * vector
    logits = shape.rows * HEADS * shape.context * dtype.size
    return {"gather_rows": operands + 2.1 * gathered, "dense_mask": operands + 1.25 * logits}


def draw_blocks(shape: Shape, overlapping: bool) -> Blocks:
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


def _forms(
    lane: str, attend: Callable[..., mx.array], layout: Callable[[], Any], needed: float
) -> dict[str, qsabench.Deferred]:
    """`attend` in each of the stock forms. Its first, untimed call evaluates the layout of the selection."""

    def build(form: stock.AttentionForm, *_: mx.array) -> Attend:
        require_memory(needed)
        selected = layout()
        return lambda q, keys, values: attend(form, q, keys, values, selected, SCALE)

    return {f"{lane}, {name}": qsabench.Deferred(partial(build, form)) for name, form in stock.FORMS.items()}


def _compiled(path: qsabench.Deferred, *inputs: mx.array) -> Attend:
    attend = cast(Attend, path.build(*inputs))
    # A layout that was still unevaluated would be traced into the graph, and computed in every call.
    mx.eval(attend(*inputs))
    return mx.compile(attend)
