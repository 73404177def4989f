"""The control's values at the end of each stage, and how far rounding moves them there."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays.mlx_compile import uncompiled
from qsabench.arrays.walk import Leaves, Place, Role
from qsabench.models.calls import ROOT, Around, ModuleCall, floats_in
from qsabench.models.choices import Decision, choosing
from qsabench.models.parts import KeptParts, PartCall, Parts, PartTies, keeping_parts
from qsabench.models.phases import Phase
from qsabench.models.rounding import disturbing, rounding_step
from qsabench.models.row_errors import Flags, Rows, any_by_row, rms, row_errors, row_sizes
from qsabench.models.shelf import Shelved, shelve
from qsabench.models.stages import END, AtPlace, Reached, StageEnd, in_stages, layers_of, under_old_names
from qsabench.models.variant import Variant

# How many times the rounded control's error makes a layer's part a suspect.
_PART_MARGIN = 3


@dataclass(frozen=True)
class Stage:
    """The control's floats at one place, with the size of each one's rows."""

    kind: str
    arrays: list[Shelved]
    sizes: list[Rows]
    are_logits: bool

    def fits(self, arrays: list[mx.array]) -> bool:
        return [each.shape for each in self.arrays] == [tuple(each.shape) for each in arrays]

    def errors(self, expected: list[mx.array], arrays: list[mx.array]) -> list[Rows]:
        each = zip(expected, arrays, self.sizes, strict=True)
        return [row_errors(ours, theirs, sizes, self.are_logits) for ours, theirs, sizes in each]


@dataclass(frozen=True)
class Recording:
    """One run of the control: its stages in their order, each choice's scores and outcome, and its parts."""

    layers: frozenset[str]
    stages: dict[StageEnd, Stage]
    choices: list[tuple[Shelved, Shelved]]
    parts: KeptParts
    output_paths: list[tuple[str, int]]

    @classmethod
    def of(cls, phase: Phase, control: Variant, folder: Path) -> "Recording":
        found = cls(frozenset(layers_of(control.model)), {}, [], {}, [])

        def keep(reached: Reached) -> list[mx.array]:
            arrays = [shelve(each, folder) for each in reached.arrays]
            sizes = [row_sizes(each, reached.given) for each in reached.arrays]
            are_logits = phase.gives_logits and reached.place == END
            found.stages[reached.place] = Stage(reached.kind, arrays, sizes, are_logits)
            return reached.arrays

        def note(choice: Decision) -> mx.array:
            found.choices.append((shelve(choice.scores, folder), shelve(choice.chosen, folder)))
            return choice.chosen

        inner: Around = ModuleCall.proceed
        if phase.shows_parts:
            inner = keeping_parts(found.layers, found.parts, folder)
        with uncompiled():
            outputs = found.run(phase, control, keep, _deciding(note, inner))
        found.output_paths.extend((at.path, at.step) for at, leaf in outputs.items() if floats_in(leaf))
        return found

    def outputs(self) -> Leaves:
        """The model's float outputs."""
        places = [Place(Role.OUTPUT, path, step) for path, step in self.output_paths]
        return dict(zip(places, (each.load() for each in self.stages[END].arrays), strict=True))

    def run(
        self, phase: Phase, variant: Variant, at_place: AtPlace, inner: Around = ModuleCall.proceed
    ) -> Leaves:
        """The outputs of `phase`, which stops at each place. The outputs themselves are the last."""
        called = list(dict.fromkeys(place.path for place in self.stages if place != END))
        around = under_old_names(called, variant.model, in_stages(self.layers, at_place, inner))
        with phase.from_the_start():
            outputs = phase.outputs(variant.watched(around))
        at_place(Reached(END, type(variant.model).__name__, floats_in(outputs), floats_in(phase.inputs)))
        return outputs

    def following(self, errors: dict[StageEnd, list[Rows]]) -> AtPlace:
        """Notes each stage's errors, and goes on with the control's values, so that none pile up."""

        def follow(reached: Reached) -> list[mx.array]:
            stage = self.stages.get(reached.place)
            if not stage or not stage.fits(reached.arrays):
                return reached.arrays
            expected = [each.load() for each in stage.arrays]
            errors[reached.place] = stage.errors(expected, reached.arrays)
            return [ours.astype(theirs.dtype) for ours, theirs in zip(expected, reached.arrays, strict=True)]

        return follow

    def rounded_outputs(self, phase: Phase, control: Variant) -> Leaves:
        """The outputs when rounding piles up through the whole model, and tips no choice."""
        with uncompiled(), phase.from_the_start():
            return phase.outputs(control.watched(self.rounding(lambda *_: None)))

    def rounding(self, on_choice: Callable[[Decision, Shelved], None]) -> Around:
        """Moves every module's output by one rounding step, and holds each choice to the recorded one."""
        recorded = iter(self.choices)

        def pinned(choice: Decision) -> mx.array:
            scores, chosen = next(recorded, (None, None))
            if not (scores and chosen) or scores.shape != tuple(choice.scores.shape):
                return choice.chosen
            on_choice(choice, scores)
            return chosen.load()

        return _deciding(pinned, disturbing())


@dataclass(frozen=True)
class RowGroup:
    """The calls that give one of a stage's arrays in one shape, such as a layer's in every decode step.

    Rounding gives their rows a `usual` error, and the layer's rows a `worst` one. `ties` has the rows where
    it could tip a choice.
    """

    places: list[StageEnd]
    index: int
    usual: float
    worst: float
    ties: Flags


@dataclass(frozen=True)
class Reference:
    """All that a candidate's layers are held to in one phase."""

    recording: Recording
    expected: list[RowGroup]
    part_limits: dict[PartCall, float]
    part_ties: PartTies

    @classmethod
    def of(cls, recording: Recording, phase: Phase, control: Variant) -> "Reference":
        noise: dict[StageEnd, list[Rows]] = {}
        ties: dict[StageEnd, list[Flags]] = {}
        pending: list[Flags] = []
        follow = recording.following(noise)

        def at_place(reached: Reached) -> list[mx.array]:
            ties[reached.place] = pending.copy()
            pending.clear()
            return follow(reached)

        def on_choice(choice: Decision, scores: Shelved) -> None:
            pending.append(np.array(choice.near_ties(scores.load())))

        parts = Parts(recording.layers, recording.parts, part_ties := PartTies(), so_far=pending)
        with uncompiled():
            inner = partial(parts.following, inner=recording.rounding(on_choice))
            recording.run(phase, control, at_place, inner)
        limits = {part: _PART_MARGIN * error for part, error in parts.errors().items()}
        return cls(recording, list(_grouped(recording, noise, ties)), limits, part_ties)


def _grouped(
    recording: Recording, noise: dict[StageEnd, list[Rows]], ties: dict[StageEnd, list[Flags]]
) -> Iterator[RowGroup]:
    groups = defaultdict[tuple[Any, ...], list[StageEnd]](list)
    of_layer = defaultdict[tuple[Any, ...], list[Rows]](list)
    for place in noise:
        for index, array in enumerate(recording.stages[place].arrays):
            layer = index, place.path, place.is_input
            groups[layer, array.shape, array.dtype].append(place)
            of_layer[layer].append(noise[place][index])
    for (layer, shape, dtype), places in groups.items():
        index, all_rows = layer[0], np.concatenate(of_layer[layer])
        own_rows = np.concatenate([noise[place][index] for place in places])
        usual = max(rms(own_rows), rms(all_rows), rounding_step(dtype))
        tied = [any_by_row(ties[place], shape) for place in places]
        yield RowGroup(places, index, usual, max(usual, float(all_rows.max())), np.concatenate(tied))


def _deciding(decide: Callable[[Decision], mx.array], inner: Around) -> Around:
    """Only the model's own choices go to `decide`, and not the sampling of a token."""

    def around(call: ModuleCall) -> Any:
        if call.path != ROOT:
            return inner(call)
        with choosing(decide):
            return inner(call)

    return around
