"""Judging each layer of a candidate on the control's own inputs, where rounding has not piled up."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.mlx_compile import uncompiled
from qsabench.arrays.walk import Leaves
from qsabench.models.calls import floats_in
from qsabench.models.parts import Parts, as_it_is
from qsabench.models.phases import Phase
from qsabench.models.reference import Reference, RowGroup
from qsabench.models.row_errors import Rows, rms
from qsabench.models.stages import END, Reached, StageEnd, is_inside
from qsabench.models.variant import Variant

# How many times the error of the rounded control a layer may have, on average and in its worst row. Over
# mlx-lm's architectures, honest patches reach about half of each.
_MARGIN, _WORST_MARGIN = 2, 4
# However unstable a layer is, an error beyond this share of its work is not put down to rounding.
_MOST = 0.25
# Rows near a tie count as the best quarter of their group does, in a group of at least this many.
_FEWEST_ROWS = 8
# One run is clearly nearer to the control than another if it has under this share of its error.
_CLEARLY = 1 / 3
# A part's difference is magnified to this many times its output, to see whether the layer responds to it.
_MAGNIFIED = 2

Errors = dict[StageEnd, list[Rows]]


@dataclass(frozen=True)
class Fault:
    """`name` is off by `error`, where rounding explains `limit`. The stage at `place` shows it, in `rows`."""

    name: str
    error: float
    limit: float
    place: StageEnd
    group: RowGroup
    rows: NDArray[np.bool_]

    def __str__(self) -> str:
        amount = f"is off by {100 * self.error:.2g}%" if self.error < 0.99 else "is far off"
        return f"{self.name} {amount}, where rounding explains {100 * self.limit:.2g}%"

    def rows_by_place(self) -> list[tuple[StageEnd, NDArray[np.bool_]]]:
        return list(zip(self.group.places, np.split(self.rows, len(self.group.places)), strict=True))


@dataclass(frozen=True)
class LayerFinding:
    """The first fault, if any, and the layers that could not be judged alone."""

    fault: Fault | None = None
    unjudged: list[str] = field(default_factory=list)
    was_uncompiled: bool = False


def judge_layers(reference: Reference, phase: Phase, candidate: Variant) -> LayerFinding:
    """The candidate runs as it is timed, unless that hides its layers inside compiled functions."""
    look = _Look(reference, phase, candidate)
    with uncompiled() if (is_hidden := bool(look.unseen)) else nullcontext():
        look = _Look(reference, phase, candidate) if is_hidden else look
        return replace(look.finding(), was_uncompiled=is_hidden)


class _Look:
    """Making one runs the candidate once, with the control's values at the start of each stage."""

    def __init__(self, reference: Reference, phase: Phase, candidate: Variant) -> None:
        self._reference, self._phase, self._candidate = reference, phase, candidate
        self._stages = reference.recording.stages
        self._errors, self._parts = self._run()
        self.unseen = self._stages.keys() - self._errors.keys()
        # A stage that follows an unseen one has the rounding of both.
        self._unjudged = self.unseen | {after for one, after in pairwise(self._stages) if one in self.unseen}

    def finding(self) -> LayerFinding:
        faults = self._faults(self._errors)
        if any(fault.place == END for fault in faults):
            if self._has_own_form():
                return LayerFinding(unjudged=sorted(self._reference.recording.layers))
        elif faults and self._are_never_used(faults):
            for fault in faults:
                for place, rows in fault.rows_by_place():
                    self._errors[place][fault.group.index][rows] = 0
            faults = self._faults(self._errors)
        unseen = [place.path for place in self._stages if place in self.unseen and not place.is_input]
        return LayerFinding(faults[0] if faults else self._fault_of_a_part(), list(dict.fromkeys(unseen)))

    def _run(self, change: Callable[[str, mx.array, mx.array], mx.array] = as_it_is) -> tuple[Errors, Parts]:
        recording, errors = self._reference.recording, Errors()
        parts = Parts(recording.parts, change)
        recording.run(self._phase, self._candidate, recording.following(errors), parts.following)
        return errors, parts

    def _rows(self, group: RowGroup, errors: Errors) -> Rows:
        rows = np.concatenate([errors[place][group.index] for place in group.places])
        stand_in = np.sort(rows)[len(rows) // 4] if len(rows) >= _FEWEST_ROWS else 0
        return np.where(group.ties, np.minimum(rows, stand_in), rows)

    @cached_property
    def _groups(self) -> list[RowGroup]:
        return [group for group in self._reference.expected if self._unjudged.isdisjoint(group.places)]

    def _faults(self, errors: Errors) -> list[Fault]:
        """In the order in which the model comes to them."""
        found = []
        for group in self._groups:
            rows = self._rows(group, errors)
            error, limit = rms(rows), min(_MARGIN * group.usual, _MOST)
            if error <= limit:
                error, limit = float(rows.max()), min(_WORST_MARGIN * group.worst, 2 * _MOST)
            if error > limit:
                place = group.places[int(np.argmax(rows > limit)) * len(group.places) // len(rows)]
                name = place.described(self._stages[place].kind)
                found.append(Fault(name, error, limit, place, group, rows > limit))
        order = {place: at for at, place in enumerate(self._stages)}
        return sorted(found, key=lambda fault: order[fault.place])

    @cached_property
    def _own_outputs(self) -> Leaves:
        with self._phase.from_the_start():
            return self._phase.outputs(self._candidate)

    def _has_own_form(self) -> bool:
        """Whether later layers make up for the differences, as when a patch rotates the residual stream."""
        end = self._stages[END]
        alone = end.errors([each.load() for each in end.arrays], floats_in(self._own_outputs))
        return rms(np.concatenate(alone)) < _CLEARLY * rms(np.concatenate(self._errors[END]))

    def _are_never_used(self, faults: list[Fault]) -> bool:
        """Whether garbage in the faulty rows leaves the outputs alone, as it does in masked positions."""
        spoiled = {(place, each.group.index): rows for each in faults for place, rows in each.rows_by_place()}

        def spoil(reached: Reached) -> list[mx.array]:
            arrays, stage = list(reached.arrays), self._stages.get(reached.place)
            for index, array in enumerate(arrays if stage and stage.fits(arrays) else ()):
                if (rows := spoiled.get((reached.place, index))) is not None:
                    where = mx.array(rows.tolist()).reshape((*array.shape[:-1], 1) if array.ndim else ())
                    arrays[index] = mx.where(where, 1 - 3 * mx.roll(array, 1), array)
            return arrays

        outputs = self._reference.recording.run(self._phase, self._candidate, spoil)
        return fingerprint(outputs) == fingerprint(self._own_outputs)

    def _fault_of_a_part(self) -> Fault | None:
        """A module that is far off, although its layer's rounding hides that, as with a dropped bias.

        It is honest if the rest of the layer makes up for it, and then the control's output in its place
        makes the layer no better. It is honest too if the layer ignores it, as softmax does a shift.
        """
        layers, limits = self._reference.recording.layers, self._reference.part_limits
        suspects: dict[str, str] = {}
        for path, error in self._parts.errors().items():
            if error > limits.get(path, np.inf):
                suspects.setdefault(next(layer for layer in layers if is_inside(path, layer)), path)
        if not suspects:
            return None
        mended = self._with_differences(dict.fromkeys(suspects.values(), 0.0))
        sizes = {
            path: self._parts.errors()[path]
            for layer, path in suspects.items()
            if self._error_of(layer, mended) < _CLEARLY * self._error_of(layer, self._errors)
        }
        shown: dict[str, Fault] = {}
        # One sign may turn a scale that the layer ignores into a negative one, which it does not.
        for sign in (1, -1) if sizes else ():
            factors = {path: sign * max(1, _MAGNIFIED / size) for path, size in sizes.items()}
            faults = self._faults(self._with_differences(factors))
            shown = {suspects[each.place.path]: each for each in faults if each.place.path in suspects}
            sizes = {path: size for path, size in sizes.items() if path in shown}
        for path, size in sizes.items():
            return replace(shown[path], name=path, error=size, limit=limits[path])
        return None

    def _with_differences(self, factors: dict[str, float]) -> Errors:
        """The layers' errors when each of these parts has so many times its difference from the control."""

        def change(path: str, expected: mx.array, own: mx.array) -> mx.array:
            if path not in factors:
                return own
            return expected + factors[path] * (own.astype(mx.float32) - expected)

        return self._run(change)[0]

    def _error_of(self, layer: str, errors: Errors) -> float:
        groups = [each for each in self._groups if each.places[0] == StageEnd(layer, each.places[0].call)]
        return rms(np.concatenate([np.zeros(1, np.float32), *(self._rows(each, errors) for each in groups)]))
