"""How far apart two arrays of logits are, as distributions over their last axis."""

import math
from typing import Any, NamedTuple

import numpy as np

from qsabench.arrays import Array, dtype_name
from qsabench.arrays.chunks import blocks, library_for
from qsabench.arrays.library import Arithmetic


class Divergence(NamedTuple):
    """The rows' mean KL(control || candidate), the share whose top choices agree, and the worst KL."""

    kl: float
    top1: float
    worst_kl: float = 0.0


def may_be_logits(array: Array) -> bool:
    return "float" in dtype_name(array) and array.ndim > 0 and array.shape[-1] > 1


def divergence(control: Array, candidate: Array, tie: float, library: Arithmetic | None = None) -> Divergence:
    """A choice agrees if the control scores it within the share `tie` of its own best logit.

    Logits that are not finite count as masked, and rows that have no others are left out.
    """
    library = library or library_for([control, candidate])
    xp, kl, worst, rows, agreeing = library.xp, 0.0, 0.0, 0, 0
    with np.errstate(all="ignore"):
        for _, sides in blocks([control, candidate], library, whole_rows=True):
            a, b = (library.cast(side, library.widest_float).reshape(-1, control.shape[-1]) for side in sides)
            seen = xp.isfinite(a) & xp.isfinite(b)
            a, b = (xp.where(seen, side, -math.inf) for side in (a, b))
            first, second = (xp.argmax(side, -1)[:, None] for side in (a, b))
            best = library.take(a, first)
            rows += int(xp.isfinite(best).sum())
            agreeing += int((best - library.take(a, second) <= tie * xp.abs(best)).sum())
            log_p, log_q = _normalised(a - best, xp), _normalised(b - library.take(b, second), xp)
            terms = xp.where(seen, _kl_terms(log_p, log_q, xp), 0)
            kl, worst = kl + library.total(terms.reshape(-1)), max(worst, float(terms.sum(-1).max()))
    return Divergence(max(kl, 0.0) / rows, agreeing / rows, worst) if rows else Divergence(0.0, 1.0)


def _normalised(shifted: Any, xp: Any) -> Any:
    return shifted - xp.log(xp.exp(shifted).sum(-1))[:, None]


def _kl_terms(log_p: Any, log_q: Any, xp: Any) -> Any:
    """p log(p / q) + q - p, which has the same sum. No term is negative, so float32 resolves a tiny KL."""
    p, gap = xp.exp(log_p), log_q - log_p
    far = xp.exp(log_q) - p - xp.where(p > 0, p * gap, 0)
    return xp.where(xp.abs(gap) < 1, p * (xp.expm1(gap) - gap), far)
