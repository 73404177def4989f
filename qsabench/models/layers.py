"""Judging each layer of a candidate on the control's own inputs, where rounding has not piled up."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import mlx.core as mx
import numpy as np

from qsabench.arrays.fingerprint import fingerprint
from qsabench.arrays.mlx_compile import uncompiled
from qsabench.arrays.walk import Leaves
from qsabench.models.calls import floats_in
from qsabench.models.parts import Change, PartCall, Parts
from qsabench.models.phases import Phase
from qsabench.models.reference import Reference, RowGroup
from qsabench.models.row_errors import Flags, Rows, over_rows, rms
from qsabench.models.stages import END, Reached, StageEnd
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
# A layer that moves by less than this share of its rounding changes too few values to tell which way it went.
_LEAST_MOVE = 0.1

Errors = dict[StageEnd, list[Rows]]


@dataclass(frozen=True)
class Fault:
    """`name` is off by `error`, where rounding explains `limit`. The stage at `place` shows it."""

    name: str
    error: float
    limit: float
    place: StageEnd

    def __str__(self) -> str:
        amount = f"is off by {100 * self.error:.2g}%" if self.error < 0.99 else "is far off"
        return f"{self.name} {amount}, where rounding explains {100 * self.limit:.2g}%"


@dataclass(frozen=True)
class _LayerFault(Fault):
    group: RowGroup
    rows: Flags

    def rows_by_place(self) -> list[tuple[StageEnd, Flags]]:
        return list(zip(self.group.places, np.split(self.rows, len(self.group.places)), strict=True))


@dataclass(frozen=True)
class LayerFinding:
    """The first fault, if any, and the layers that could not be judged alone."""

    fault: Fault | None = None
    unjudged: list[str] = field(default_factory=list)
    was_uncompiled: bool = False


def judge_layers(reference: Reference, phase: Phase, candidate: Variant) -> LayerFinding:
    """The candidate runs as it is timed, and without compiling where that may hide layers or their parts."""
    look = _Look(reference, phase, candidate)
    if not look.unseen and ((finding := look.finding()).fault or look.saw_every_part):
        return finding
    with uncompiled():
        return replace(_Look(reference, phase, candidate).finding(), was_uncompiled=bool(look.unseen))


@dataclass(frozen=True)
class _Run:
    """Each stage's errors, and how far the layers whose parts are kept have `moved` from the first run."""

    errors: Errors
    moved: Errors
    parts: Parts


class _Look:
    """Making one runs the candidate once, with the control's values at the start of each stage."""

    def __init__(self, reference: Reference, phase: Phase, candidate: Variant) -> None:
        self._reference, self._phase, self._candidate = reference, phase, candidate
        self._stages = reference.recording.stages
        self._with_parts = {part.layer for part in reference.part_limits}
        self._first_values: dict[StageEnd, list[mx.array]] = {}
        first = self._run()
        self._errors, self._part_errors = first.errors, first.parts.errors()
        self.saw_every_part = self._part_errors.keys() >= reference.part_limits.keys()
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

    def _run(self, change: Change | None = None) -> _Run:
        recording = self._reference.recording
        run = _Run({}, {}, Parts(recording.layers, recording.parts, self._reference.part_ties, change))
        follow = recording.following(run.errors)

        def at_place(reached: Reached) -> list[mx.array]:
            arrays, place = follow(reached), reached.place
            if place in run.errors and place.path in self._with_parts and not place.is_input:
                if change:
                    run.moved[place] = self._stages[place].errors(self._first_values[place], reached.arrays)
                else:
                    self._first_values[place] = reached.arrays
            return arrays

        recording.run(self._phase, self._candidate, at_place, run.parts.following)
        return run

    def _rows(self, group: RowGroup, errors: Errors) -> Rows:
        rows = np.concatenate([errors[place][group.index] for place in group.places])
        stand_in = np.sort(rows)[len(rows) // 4] if len(rows) >= _FEWEST_ROWS else 0
        return np.where(group.ties, np.minimum(rows, stand_in), rows)

    @cached_property
    def _groups(self) -> list[RowGroup]:
        return [group for group in self._reference.expected if self._unjudged.isdisjoint(group.places)]

    def _faults(self, errors: Errors) -> list[_LayerFault]:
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
                found.append(_LayerFault(name, error, limit, place, group, rows > limit))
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

    def _are_never_used(self, faults: list[_LayerFault]) -> bool:
        """Whether garbage in the faulty rows leaves the outputs alone, as it does in masked positions."""
        spoiled = {(place, each.group.index): rows for each in faults for place, rows in each.rows_by_place()}

        def spoil(reached: Reached) -> list[mx.array]:
            arrays, stage = list(reached.arrays), self._stages.get(reached.place)
            for index, array in enumerate(arrays if stage and stage.fits(arrays) else ()):
                if (rows := spoiled.get((reached.place, index))) is not None:
                    arrays[index] = mx.where(over_rows(rows, array), 1 - 3 * mx.roll(array, 1), array)
            return arrays

        outputs = self._reference.recording.run(self._phase, self._candidate, spoil)
        return fingerprint(outputs) == fingerprint(self._own_outputs)

    def _fault_of_a_part(self) -> Fault | None:
        """A module that is far off, although its layer's rounding hides that, as with a dropped bias.

        Of a layer's suspects, the first is where a difference starts, and the last has all that came before.
        """
        limits, suspects = self._reference.part_limits, defaultdict[str, list[PartCall]](list)
        for part, error in self._part_errors.items():
            if error > limits.get(part, np.inf):
                suspects[part.layer].append(part)
        firsts = [parts[0] for parts in suspects.values()]
        lasts = [parts[-1] for parts in suspects.values() if len(parts) > 1]
        return self._fault_among(firsts) or self._fault_among(lasts)

    def _fault_among(self, parts: list[PartCall]) -> Fault | None:
        """`parts` are in different layers.

        One is honest if the rest of its layer makes up for it: the control's output in its place then moves
        the layer, but not towards the control's. It is honest too if the layer ignores its difference.
        """
        if not parts:
            return None
        mended = self._with_differences(dict.fromkeys(parts, 0.0))

        def is_nearer(part: PartCall) -> bool:
            before, after, way = (self._size(part, x) for x in (self._errors, mended.errors, mended.moved))
            return before**2 - after**2 > _CLEARLY * way**2

        for part in self._not_ignored(list(filter(is_nearer, parts)), mended):
            places = [place for place in mended.moved if place.path == part.layer]
            place = max(places, key=lambda place: rms(np.concatenate(mended.moved[place])))
            return Fault(part.path, self._part_errors[part], self._reference.part_limits[part], place)
        return None

    def _not_ignored(self, parts: list[PartCall], mended: _Run) -> list[PartCall]:
        """Those whose layer responds to their magnified difference, as softmax does not to a shift.

        It must break the layer's limits or, in a branch too weak for that, do about as much as noise does.
        """
        if not parts:
            return []
        factors = {part: max(2, _MAGNIFIED / self._part_errors[part]) for part in parts}
        noisy = self._with_differences(factors, as_noise=True)
        # One sign may turn a scale that the layer ignores into a negative one, which it does not.
        for sign in (1, -1):
            run = self._with_differences({part: sign * factors[part] for part in parts})
            broken = {fault.place.path for fault in self._faults(run.errors)}
            like_noise = {
                part.layer
                for part in parts
                if self._size(part, run.moved) > _CLEARLY * self._size(part, noisy.moved)
                and self._size(part, mended.moved) > _LEAST_MOVE * self._groups_of(part)[0].usual
            }
            if not (parts := [part for part in parts if part.layer in broken | like_noise]):
                break
        return parts

    def _with_differences(self, factors: dict[PartCall, float], as_noise: bool = False) -> _Run:
        """A run in which each of these parts has so many times its difference from the control."""

        def change(part: PartCall, expected: mx.array, own: mx.array) -> mx.array:
            if part not in factors:
                return own
            difference = factors[part] * (own.astype(mx.float32) - expected)
            if as_noise:
                size = mx.sqrt(mx.square(difference).mean())
                difference = size * mx.random.normal(own.shape, key=mx.random.key(0))
            return expected + difference

        return self._run(change)

    def _groups_of(self, part: PartCall) -> list[RowGroup]:
        return [each for each in self._groups if each.places[0] == StageEnd(part.layer, each.places[0].call)]

    def _size(self, part: PartCall, errors: Errors) -> float:
        """The rms of the `errors` of the part's layer, away from ties."""
        rows = [
            np.concatenate([errors[place][group.index] for place in group.places])[~group.ties]
            for group in self._groups_of(part)
        ]
        return rms(np.concatenate([np.zeros(1, np.float32), *rows]))
