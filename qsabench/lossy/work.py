"""The work whose quality is measured: the user's sampling loop, or one phase of a model."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from qsabench.arrays import finish, seed_generators
from qsabench.base.errors import InputError, unknown
from qsabench.importing.file import import_file
from qsabench.lossy.inputs import with_inputs_for
from qsabench.models.calls import arrays_in, watching
from qsabench.models.load import LanguageModel, ModuleWithInputs
from qsabench.models.phases import Phase
from qsabench.models.request import Model
from qsabench.models.variant import Variant

_EXPECTED = "Write it as `def sample(model, *inputs)`, and `yield` the latents after each step."


class Work:
    """`who` names the work in errors. Its result is its last step if it `is_loop`, and else every step."""

    who = "model"
    is_loop = False

    def start(self, variant: Variant, seed: int) -> Iterator[Any]:
        """Each step's outputs. What comes before the first step is done by the time this returns."""
        raise NotImplementedError

    def warm_up(self, make: Callable[[], Variant]) -> None:
        """Have a side's kernels compiled, if the runs are timed."""


@dataclass(frozen=True)
class PhaseWork(Work):
    loaded: Model
    phase_of: Callable[[Any], Phase]
    # Each has read its tokenizer.
    _passages: dict[int, LanguageModel] = field(default_factory=dict)

    def start(self, variant: Variant, seed: int) -> Iterator[Any]:
        if isinstance(self.loaded, LanguageModel):
            phase = self.phase_of(self._passages.setdefault(seed, replace(self.loaded, passage=seed)))
        else:
            phase = self.phase_of(with_inputs_for(self.loaded, seed))
        arguments = phase.arguments(variant)
        seed_generators(seed)
        return (phase.view(phase.step(variant, *arguments)) for _ in range(phase.steps))


@dataclass(frozen=True)
class Loop(Work):
    """`sample` is the function that `--loop` names as `target`."""

    loaded: ModuleWithInputs
    target: str
    sample: Callable[..., Any]
    who: str = field(default="loop", init=False)
    is_loop: bool = field(default=True, init=False)

    @classmethod
    def named(cls, target: str, loaded: Model) -> "Loop":
        if not isinstance(loaded, ModuleWithInputs):
            raise InputError(
                f"--loop needs a MODEL of the form FILE.py:FUNCTION. For a language model such as "
                f"{loaded.name}, give --lossy alone."
            )
        file, _, name = target.rpartition(":")
        if not file or not name:
            raise InputError(f"--loop {target}: write it as FILE.py:FUNCTION, such as net.py:sample.")
        names = vars(import_file(file))
        if not callable(sample := names.get(name)):
            own = [key for key, value in names.items() if inspect.isgeneratorfunction(value)]
            raise unknown("function", name, own, f"--loop {file}")
        try:
            inspect.signature(sample).bind(None, *loaded.inputs, **loaded.keywords)
        except TypeError as error:
            raise InputError(
                f"--loop {target} cannot take the model and its inputs: {error}. {_EXPECTED}"
            ) from None
        return cls(loaded, target, sample)

    def start(self, variant: Variant, seed: int) -> Iterator[Any]:
        drawn = with_inputs_for(self.loaded, seed)
        seed_generators(seed)
        return self._steps(variant, drawn)

    def warm_up(self, make: Callable[[], Variant]) -> None:
        """One call, on a model that is then dropped with any state. A sampler may call it in another way."""
        drawn, variant = with_inputs_for(self.loaded, 0), make()
        with suppress(Exception):
            finish(arrays_in(variant(*drawn.inputs, **drawn.keywords)))

    def _steps(self, variant: Variant, drawn: ModuleWithInputs) -> Iterator[Any]:
        """The sampler gets the module itself, since it may use its attributes and its other methods."""
        model, around, count = variant.model, variant.around, 0
        with variant.edits, watching(model, around, variant.unpatched) if around else nullcontext():
            steps = self.sample(model, *drawn.inputs, **drawn.keywords)
            if not isinstance(steps, Iterator):
                kind = type(steps).__name__
                raise InputError(f"--loop {self.target} is no generator: it returned {kind}. {_EXPECTED}")
            for step in steps:
                count += 1
                yield step
        if not count:
            raise InputError(f"--loop {self.target} yielded nothing. {_EXPECTED}")
