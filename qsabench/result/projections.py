"""Telling rounding from a fault by the projections of two results' outputs.

A sum under random signs changes by about the Euclidean norm of the change in its terms.
"""

import math

from qsabench.result.trial import Arm, Projection, Sums

# A few sums give the norm of an error only roughly, and each result may be a tolerance from the truth.
_MARGIN = 3
# Another device may compute in less precision, such as TF32, and break ties in another way.
_ALLOWED_ON_OTHER_DEVICE = 0.05


def output_fault(base: Arm, head: Arm, one_device: bool) -> str | None:
    """How the head's outputs differ from the base's by more than the base's tolerance, if they do."""
    if not base.projections or not head.projections:
        return None
    before, after = ({each.name: each for each in arm.projections or ()} for arm in (base, head))
    # Where a trial's states could not be compared, it has the outputs of one more step in their place.
    has_state = {any(each.is_state for each in side.values()) for side in (before, after)}
    for name, projection in (before | after).items():
        if len(has_state) == 1 and not projection.is_state and (name not in before or name not in after):
            return f"only the {'base' if name in before else 'head'} has {name}"
    share = max(base.reference_error or 0, 0 if one_device else _ALLOWED_ON_OTHER_DEVICE)
    for name, projection in before.items():
        if name in after and (fault := _fault(projection, after[name], share, one_device)):
            return f"{name} {fault}"
    return None


def _fault(base: Projection, head: Projection, share: float, one_device: bool) -> str | None:
    if base.kind != head.kind:
        # As in a gate, a state may be laid out anew.
        return None if base.is_state else "has another shape or dtype"
    if base.non_finite != head.non_finite:
        return "is NaN or infinite in other places"
    if one_device and base.exact and base.bits != head.bits:
        return "has other values"
    unmasked = base.unmasked if base.is_masked else None
    for before, after in ((unmasked, head.unmasked or head.whole), (base.whole, head.whole)):
        if before and after and (fault := _too_far(before, after, share)):
            return fault
    return None


def _too_far(base: Sums, head: Sums, share: float) -> str | None:
    """How far apart the sums are, if that is past both the tolerance and `share` of the norm."""
    changes = [after - before for before, after in zip(base.sums, head.sums, strict=False)]
    error = max(math.hypot(*changes) / math.sqrt(len(changes) or 1), abs(head.norm - base.norm))
    allowed = max(base.allowed, share * base.norm)
    if error <= _MARGIN * allowed:
        return None
    if not base.norm:
        return "is no longer zero"
    return f"has a relative_rmse of about {error / base.norm:.2g}, where {allowed / base.norm:.2g} is allowed"
