"""What MODEL names: a language model for mlx-lm, or `FILE.py:FUNCTION`."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from qsabench.arrays import seed_generators
from qsabench.base.errors import InputError, unknown
from qsabench.importing.file import blaming, import_file
from qsabench.models.checkpoint import Access, Checkpoint

DEFAULT_TEXT_FILE = Path(__file__).with_name("prompt.txt")
_EXPECTED = "an mlx.nn module and a tuple of its inputs, as in `return block, (x,)`"


@dataclass(frozen=True)
class Loaded:
    """`model` has not read its weights yet. `build` makes it once more."""

    name: str
    model: Any
    build: Callable[[], Any]

    def twin(self) -> Any:
        """Another model on the same weights. Assigning to one of its arrays leaves this model's alone."""
        twin, own = self.build(), set(map(id, self.model.modules()))
        if not own.isdisjoint(map(id, twin.modules())):
            # Compiled functions cannot be copied, and need not be.
            functions = [
                each for module in twin.modules() for each in vars(module).values() if callable(each)
            ]
            twin = copy.deepcopy(twin, {id(each): each for each in functions if not inspect.ismethod(each)})
        arrays = self.model.filter_and_map(
            lambda _module, _key, value: isinstance(value, dict | list | mx.array)
        )
        # A table that this model made as it ran has no place in the twin, which makes its own.
        return twin.update(tree_map(copy.copy, arrays), strict=False)


@dataclass(frozen=True)
class ModuleWithInputs(Loaded):
    inputs: tuple[Any, ...]


@dataclass(frozen=True)
class LanguageModel(Loaded):
    checkpoint: Checkpoint
    config: dict[str, Any]

    @cached_property
    def vocabulary(self) -> int:
        """A configuration may leave it to the architecture."""
        stated = self.config.get("vocab_size") or (self.config.get("text_config") or {}).get("vocab_size")
        return int(stated or self.model(mx.zeros((1, 1), mx.int32)).shape[-1])

    @cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.read_tokenizer()

    def tokens(self, count: int) -> mx.array:
        """[1, count] ids of a built-in story, repeated as needed. Without a tokenizer, random ones."""
        if not self.tokenizer:
            return mx.random.randint(0, self.vocabulary, (1, count), key=mx.random.key(0))
        return repeated(self.tokenizer.encode(DEFAULT_TEXT_FILE.read_text("utf-8")), count) % self.vocabulary

    def check_fits(self, tokens: int, flags: str) -> None:
        # A learned position table has `n_positions` rows, and MLX would read past its end without an error.
        if tokens > (most := self.config.get("n_positions", tokens)):
            raise InputError(f"{self.name} takes at most {most} tokens, and this is {tokens}. Lower {flags}.")


def repeated(ids: list[int], count: int) -> mx.array:
    return mx.array((ids * -(-count // len(ids)))[:count])[None]


def names_a_function(model: str) -> bool:
    """Whether MODEL is meant as `FILE.py:FUNCTION`, and not as a Hugging Face name or a folder."""
    return (model.endswith(".py") or ":" in model) and not Path(model).is_dir()


def load(source: str, access: Access | None = None) -> LanguageModel | ModuleWithInputs:
    access = access or Access()
    if not names_a_function(source):
        return load_language_model(source, access)
    access.refuse_revision(source)
    return load_function(source)


def load_language_model(source: str, access: Access) -> LanguageModel:
    checkpoint = Checkpoint.find(source, access)
    model, config = checkpoint.read_model()
    return LanguageModel(checkpoint.name, model, lambda: checkpoint.read_model()[0], checkpoint, config)


def load_function(target: str) -> ModuleWithInputs:
    file, _, name = target.rpartition(":") if ":" in target else (target, "", "")
    module = import_file(file)
    names = vars(module)
    if not callable(function := names.get(name)):
        own = [key for key, x in names.items() if inspect.isfunction(x) and x.__module__ == module.__name__]
        if not own:
            raise InputError(f"{file} defines no function. Add one that returns {_EXPECTED}.")
        if not name:
            raise InputError(f"{file}: name a function, as in {file}:{own[-1]}. It has: {', '.join(own)}.")
        raise unknown("function", name, own, file)

    def build() -> tuple[Any, tuple[Any, ...]]:
        seed_generators(0)
        with blaming(f"{target} failed when called with no arguments"):
            made = function()
        match made:
            case (nn.Module() as model, tuple() | list() as inputs):
                return model, tuple(inputs)
        kinds = f"({', '.join(type(x).__name__ for x in made[:6])})" if isinstance(made, tuple) else None
        raise InputError(f"{target} returned {kinds or type(made).__name__}, and should return {_EXPECTED}.")

    model, inputs = build()
    return ModuleWithInputs(Path(target).name, model, lambda: build()[0], inputs)
