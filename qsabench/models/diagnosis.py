"""Saying which module is the cause: of a patch's mismatch, or of a port's difference from its original."""

from functools import partial
from typing import Any

from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.mlx_compile import uncompiled
from qsabench.models.calls import Around, ModuleCall, floats_in, modules_of
from qsabench.models.divergence import ModuleComparison, ModuleError, Runner
from qsabench.models.layouts import relative_error
from qsabench.models.phases import Phase
from qsabench.models.reference import Recording
from qsabench.models.stages import Reached, StageEnd
from qsabench.models.variant import Variant

_SAME_WHEN_RERUN = (
    "Run from the start without compiling, the sides agree. So a compiled function may have frozen a value "
    "such as an offset, or the patch keeps state that belongs in the model's cache."
)
# Another module makes up for one, as after a folded scale, that is this many times further off than
# the outputs are.
_MADE_UP_FOR = 1000


def cause_of_mismatch(
    phase: Phase, control: Variant, candidate: Variant, stage: tuple[Recording, StageEnd] | None = None
) -> str | None:
    """The first module that diverges, in the `stage` that ends at a place or else in the whole model."""
    with uncompiled(), phase.from_the_start():
        if fingerprint(phase.outputs(control)) == fingerprint(phase.outputs(candidate)):
            return _SAME_WHEN_RERUN
    runners = (
        _only_in(*stage, phase, side) if stage else _whole(phase, side) for side in (control, candidate)
    )
    comparison = ModuleComparison(*runners)
    found = [each for each in comparison.found if not each.is_faint] or comparison.found
    # A tolerance of the user's may be tighter than rounding.
    if not (first := next((each for each in found if each.error > each.limit), _largest(found))):
        return None
    text = f"The first module whose output diverges is {first}."
    if gone := comparison.no_longer_called(first):
        text += f" In it, the candidate no longer calls {', '.join(gone)}."
    return text


def faults_of_port(phase: Phase, port: Variant, original: Variant) -> tuple[int, str | None]:
    """How many calls of modules were compared, and a remark on those that are off by more than rounding."""
    outputs = zip(*(floats_in(phase.outputs(side)) for side in (original, port)), strict=True)
    overall = max((relative_error(*pair) for pair in outputs), default=0.0)
    comparison = ModuleComparison(_whole(phase, original), _whole(phase, port))
    found = [
        each for each in comparison.beyond_rounding() if each.is_faint or each.error < _MADE_UP_FOR * overall
    ]
    sentences = []
    if found:
        sentences.append(f"The first module that gets good inputs and gives a bad output is {found[0]}.")
    if (worst := _largest(found)) and worst.call.key[0] != found[0].call.key[0]:
        paths = {each.call.key[0] for each in found}
        sentences.append(f"Of {len(paths):,} such modules, the furthest off is {worst}.")
    if found and (training := _in_training(port.model) or _in_training(original.model)):
        sentences.append(f"{training} is in training mode. Call `eval()` on both models.")
    if comparison.left_out:
        sentences.append(f"The last {comparison.left_out:,} calls were not compared. Give smaller inputs.")
    return comparison.compared, " ".join(sentences) or None


def _in_training(model: Any) -> str | None:
    """The first module that computes something else in training, which is how both libraries start."""
    for path, module in modules_of(model).items():
        kind = type(module).__name__
        if module.training and kind.startswith(("Dropout", "BatchNorm")) and getattr(module, "p", None) != 0:
            return f"{path} ({kind})"
    return None


def _largest(found: list[ModuleError]) -> ModuleError | None:
    return max(found, key=lambda each: each.error, default=None)


def _whole(phase: Phase, variant: Variant) -> Runner:
    def run(around: Around) -> None:
        with phase.from_the_start():
            phase.outputs(variant.watched(around))

    return run


def _only_in(recording: Recording, end: StageEnd, phase: Phase, variant: Variant) -> Runner:
    """Its function gets only the calls of one stage, which starts from the control's values."""
    places, follow = list(recording.stages), recording.following({})
    start = places[places.index(end) - 1] if end != places[0] else None
    last: StageEnd | None = None

    def at_place(reached: Reached) -> Any:
        nonlocal last
        last = reached.place
        return follow(reached)

    def inner(around: Around, call: ModuleCall) -> Any:
        return around(call) if last == start else call.proceed()

    def run(around: Around) -> None:
        nonlocal last
        last = None
        recording.run(phase, variant, at_place, partial(inner, around))

    return run
