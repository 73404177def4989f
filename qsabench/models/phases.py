"""The work that is timed. Prefill and decode make the calls that mlx-lm makes when it generates."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, cast

import mlx.core as mx

from qsabench.arrays import finish, seed_generators
from qsabench.arrays.walk import Leaves, Place, output_leaves
from qsabench.base.errors import InputError
from qsabench.checks.failure import fail
from qsabench.checks.inputs import CannotVary, GuardedInputs
from qsabench.checks.variations import all_at_once
from qsabench.machine.backend import active_backend
from qsabench.models.calls import arrays_in, separate_copy, submit
from qsabench.models.load import LanguageModel, ModuleWithInputs
from qsabench.models.variant import Variant

MOST_TOKENS = {"prefill": 2**20, "decode": 4096, "batch": 1024}
# mlx-lm reads a prompt in pieces of this many tokens.
_PIECE = 2048
# A prompt's logits are kept for comparing in about this many values, and at least so many for a position.
_VALUES_KEPT, _FEWEST_COLUMNS = 2**22, 256


class Phase:
    """`step(variant, *inputs)` is one call. A state, if there is one, follows the inputs."""

    name: str
    inputs: tuple[Any, ...]
    steps = 1
    tokens: int | None = None
    gives_logits = False
    # Whether the modules inside its layers are looked at too, which takes room on disk.
    shows_parts = False
    # The last position that a language model reads.
    reach = 0
    batch = 1
    # For a message, how a run that is only checked differs from the one that is timed.
    setting = ""

    def new_state(self, variant: Variant) -> Callable[[], Any] | None:
        return None

    def step(self, variant: Variant, *arguments: Any) -> Any:
        raise NotImplementedError

    def view(self, returned: Any) -> Any:
        """What is compared of a step's outputs."""
        return returned

    def from_the_start(self) -> AbstractContextManager[None]:
        """In this block, a run also repeats the work that its state is made from."""
        return nullcontext()

    def arguments(self, variant: Variant) -> tuple[Any, ...]:
        """Those for one run of `steps` calls, evaluated."""
        seed_generators(0)
        make = self.new_state(variant)
        arguments = (*self.inputs, make()) if make else self.inputs
        finish(arrays_in(arguments))
        return arguments

    def run_on_other_inputs(self, variant: Variant) -> None:
        """A patch that keeps something of its first inputs is then wrong on the real ones."""
        # A sampler's steps differ in their timestep, which is a single number.
        inputs = [_other_number(each) for each in self._other_values()]
        self.outputs(variant, (*inputs, *self.arguments(variant)[len(self.inputs) :]))

    def on_other_values(self) -> "Phase":
        other = copy.copy(self)
        other.name, other.setting = "other", "other values of the inputs"
        other.inputs, other.shows_parts = self._other_values(), False
        return other

    def _other_values(self) -> tuple[Any, ...]:
        others = GuardedInputs(copy.deepcopy(self.inputs))
        with suppress(CannotVary), others.varied(all_at_once(others.operands), seed=0):
            return tuple(separate_copy(others.values))
        return self.inputs

    def first_outputs(self, control: Variant) -> Leaves:
        """The outputs of the unpatched model, from a run that has been begun if there is one."""
        return self.outputs(control)

    def outputs(self, variant: Variant, arguments: tuple[Any, ...] | None = None) -> Leaves:
        """Of one run, under the names that a trial gives them."""
        arguments, found = arguments or self.arguments(variant), dict[Place, Any]()
        for step in range(1, self.steps + 1):
            leaves = output_leaves(self.view(self.step(variant, *arguments)), step)
            finish(leaves.values())
            found |= leaves
        return found


class Forward(Phase):
    """One call of a module. Its keyword inputs follow the others in `inputs`."""

    name, shows_parts = "forward", True

    def __init__(self, loaded: ModuleWithInputs) -> None:
        self.inputs, self._keywords = (*loaded.inputs, *loaded.keywords.values()), list(loaded.keywords)
        seed_generators(0)
        self._updates_itself, key = False, cast(Any, mx.random).state[0]
        held = arrays_in(loaded.model)
        returned = self.step(Variant(loaded.model), *copy.deepcopy(self.inputs))
        self._updates_itself = list(map(id, held)) != list(map(id, arrays_in(loaded.model)))
        # A compiled patch can freeze a random draw, which only a second call shows.
        self.steps = 1 if mx.array_equal(key, cast(Any, mx.random).state[0]) else 2
        # Nothing has evaluated it yet.
        self._first = returned if self.steps == 1 and not self._updates_itself else None

    def first_outputs(self, control: Variant) -> Leaves:
        if self._first is None:
            return self.outputs(control)
        finish((leaves := output_leaves(self._first)).values())
        return leaves

    def step(self, variant: Variant, *arguments: Any) -> Any:
        count = len(arguments) - len(self._keywords)
        returned = variant(*arguments[:count], **dict(zip(self._keywords, arguments[count:], strict=True)))
        # Such as a BatchNorm in training, whose running statistics are part of its work.
        if self._updates_itself:
            submit(arrays_in([returned, variant.model]))
        return returned


class _Reading(Phase):
    """A language model's work on a `batch` of prompts."""

    gives_logits = True

    def __init__(self, loaded: LanguageModel, reach: int, batch: int, flags: str = "--prefill") -> None:
        loaded.check_fits(reach, flags)
        if _checked("batch", batch) > 1 and not Variant(loaded.model).can_batch():
            raise InputError(f"This mlx-lm cannot batch the caches of {loaded.name}. Leave out --batch.")
        self.reach, self.batch, self._text = reach, batch, loaded.tokens(reach, batch)
        self._dtype = loaded.logits_dtype

    def view(self, returned: Any) -> Any:
        """Logits in another precision are as good."""
        return returned.astype(self._dtype)


class FillCache(_Reading):
    """Reading a prompt into the cache. Nothing evaluates its logits, so the output layer does not run."""

    name = "prefill"

    def __init__(self, loaded: LanguageModel, tokens: int, batch: int = 1) -> None:
        super().__init__(loaded, _checked("prefill", tokens), batch)
        self.inputs, self.tokens = (self._text,), tokens * batch

    def new_state(self, variant: Variant) -> Callable[[], Any]:
        return partial(variant.new_cache, self.batch)

    def step(self, variant: Variant, *arguments: Any) -> Any:
        fill(variant, *arguments)


@dataclass
class Decoding:
    """A cache, the place in the text, and the token that the model last chose."""

    cache: list[Any]
    position: int = 0
    chosen: mx.array = field(default_factory=lambda: mx.zeros((1, 1), mx.uint32))

    def next_logits(self, variant: Variant, text: mx.array) -> mx.array:
        """After the text's next token, whatever the model would have chosen."""
        previous, at = self.chosen, self.position
        # Reading the last step's choice makes this one wait for it, as a real one has to.
        token = mx.where(True, text[:, at : at + 1], previous.view(text.dtype))
        logits: mx.array = variant(token, cache=self.cache)[:, -1]
        self.position, self.chosen = at + 1, mx.argmax(logits, -1, keepdims=True)
        # The device starts on this step before the host reads the last one's token.
        submit([self.chosen])
        previous.tolist()
        return logits


class _LastLogits(tuple[mx.array, ...]):
    """The `earlier` positions' logits are compared too, but a user never waits for them."""

    earlier: list[mx.array]


class Prefill(_Reading):
    """From the prompt until the first new token is read, which mlx-lm does after it has begun the second."""

    name = "prefill"

    def __init__(self, loaded: LanguageModel, tokens: int, batch: int = 1) -> None:
        super().__init__(loaded, _checked("prefill", tokens) + 1, batch)
        self.inputs, self.tokens = (self._text,), tokens * batch

    def new_state(self, variant: Variant) -> Callable[[], Any]:
        return lambda: Decoding(variant.new_cache(self.batch))

    def step(self, variant: Variant, *arguments: Any) -> _LastLogits:
        text, state = arguments
        earlier, last = fill(variant, text[:, :-2], state.cache), text[:, -2:]
        logits = _LastLogits(state.next_logits(variant, last) for _ in range(2))
        logits.earlier = earlier
        return logits

    def view(self, returned: _LastLogits) -> mx.array:
        """Every position's logits. For a long prompt, each is the largest of a group of tokens."""
        pieces = [*(piece.flatten(0, -2) for piece in returned.earlier), *returned]
        # Each piece is freed once it is reduced. A long prompt's logits can outweigh the model.
        returned.earlier.clear()
        if (rows := sum(map(len, pieces))) != (positions := self.inputs[0].size):
            raise fail(
                "invalid",
                f"The model gave logits for {rows:,} of {positions:,} positions. Return them all, so that "
                "they can be checked. They cost nothing: as in mlx-lm, the timing evaluates only the last.",
            )
        vocabulary = returned[0].shape[-1]
        columns = min(vocabulary, max(_VALUES_KEPT // rows, _FEWEST_COLUMNS))
        for at, piece in enumerate(pieces):
            padded = mx.pad(piece, [(0, 0), (0, -vocabulary % columns)], constant_values=-math.inf)
            pieces[at] = padded.reshape(len(piece), -1, columns).max(axis=1)
            mx.eval(pieces[at])
        return mx.concatenate(pieces).astype(self._dtype)


class Decode(_Reading):
    """One token a step, from where `Prefill` ends: after a prompt and one step, which may grow the cache."""

    name = "decode"

    def __init__(self, loaded: LanguageModel, prompt: int, steps: int, batch: int = 1) -> None:
        count = _checked("prefill", prompt) + 1 + _checked("decode", steps)
        super().__init__(loaded, count, batch, "--prefill or --decode")
        text = self._text
        self.prompt, self._first_token = text[:, :prompt], text[:, prompt : prompt + 1]
        self.inputs, self.steps, self.tokens = (text[:, prompt + 1 :],), steps, batch
        self.filled: Callable[[Variant], list[Any]] = cache(self._fill_once)

    def new_state(self, variant: Variant) -> Callable[[], Any]:
        def make() -> Decoding:
            # A cache that shared its buffers would be copied by the first step, inside the clock.
            return Decoding(separate_copy(self.filled(variant)))

        return make

    def step(self, variant: Variant, *arguments: Any) -> mx.array:
        text, state = arguments
        logits: mx.array = state.next_logits(variant, text)
        return logits

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        kept, self.filled = self.filled, self._fill_once
        try:
            yield
        finally:
            self.filled = kept

    def _fill_once(self, variant: Variant) -> list[Any]:
        filled = variant.new_cache(self.batch)
        # A watched run evaluates the logits, so no more than one piece's are held.
        for start in range(0, self.prompt.shape[1], _PIECE):
            fill(variant, self.prompt[:, start : start + _PIECE], filled)
        fill(variant, self._first_token, filled)
        return filled


def phase_of(
    loaded: LanguageModel | ModuleWithInputs, prompt: int | None, steps: int | None, batch: int = 1
) -> Phase:
    """The work whose modules are looked at: decoding if there are `steps`, and otherwise the prompt."""
    if isinstance(loaded, ModuleWithInputs):
        return Forward(loaded)
    prompt = default_tokens(active_backend())[0] if prompt is None else prompt
    return FillCache(loaded, prompt, batch) if steps is None else Decode(loaded, prompt, steps, batch)


def default_tokens(backend: str) -> tuple[int, int]:
    """For prefill and decode. On a CPU, MLX needs a good part of a second for each, even in a small model."""
    return (16, 4) if backend == "cpu" else (512, 64)


def fill(variant: Variant, prompt: mx.array, cache: list[Any]) -> list[mx.array]:
    """Read `prompt` into `cache`, and return each piece's logits, unevaluated."""
    logits = []
    for start in range(0, prompt.shape[1], _PIECE):
        logits.append(variant(prompt[:, start : start + _PIECE], cache=cache))
        mx.eval(arrays_in(cache))
        mx.clear_cache()
    return logits


def _other_number(value: Any) -> Any:
    """A smaller one in the place of an array that is a single number."""
    if isinstance(value, mx.array) and value.size == 1 and value.dtype != mx.bool_:
        return (value * 0.75).astype(value.dtype)
    return value


def _checked(name: str, count: object) -> int:
    if type(count) is not int or not 1 <= count <= MOST_TOKENS[name]:
        span = f"from 1 to {MOST_TOKENS[name]:,}"
        if name == "decode":
            span += " (or 0 to leave it out)"
        raise InputError(f"{name} should be a whole number {span}, not {count!r}.")
    return count
