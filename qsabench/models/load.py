"""What MODEL names: a language model for mlx-lm, or `FILE.py:FUNCTION`."""

import copy
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from qsabench.arrays import seed_generators
from qsabench.base.errors import InputError, describe, missing_extra, unknown
from qsabench.importing.file import blaming, import_file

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
    folder: Path
    config: dict[str, Any]

    @property
    def vocabulary(self) -> int:
        return int(self.config.get("vocab_size") or self.config["text_config"]["vocab_size"])

    @cached_property
    def tokenizer(self) -> Any:
        """None if the folder has none, as one with random weights may not."""
        from mlx_lm.utils import load_tokenizer

        if not any(self.folder.glob("*token*")) and not any(self.folder.glob("vocab*")):
            return None
        with blaming(f"The tokenizer of {self.name} could not be loaded"):
            return load_tokenizer(self.folder)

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


def load(source: str) -> LanguageModel | ModuleWithInputs:
    return load_function(source) if names_a_function(source) else load_language_model(source)


def load_language_model(source: str) -> LanguageModel:
    try:
        from mlx_lm.utils import load_model
    except ImportError:
        raise missing_extra("A language model", "capture") from None
    folder = Path(source).expanduser()
    if source.startswith((".", "/", "~")) and not folder.is_dir():
        raise InputError(f"{source}: no such folder. Give a model's folder, or its name on Hugging Face.")
    name = folder.resolve().name if folder.exists() else source
    try:
        if not folder.exists():
            folder = _downloaded(source)
        model, config = load_model(folder := folder.resolve(), lazy=True)
    except Exception as error:  # The hub and mlx-lm each have errors of their own.
        cause = describe(error).splitlines()[0].rstrip(": ")
        raise InputError(
            f"{source}: cannot load the model ({cause}). Give a Hugging Face "
            "name, or a folder with config.json and safetensors weights, of a kind that mlx-lm supports."
        ) from None
    return LanguageModel(name, model, lambda: load_model(folder, lazy=True)[0], folder, config)


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache, utils

    # A worker's output is passed on line by line, which a progress bar does not survive.
    utils.disable_progress_bars()
    if not isinstance(try_to_load_from_cache(name, "config.json"), str):
        print(f"Fetching {name} from Hugging Face...", file=sys.stderr, flush=True)
    wanted = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
    return Path(snapshot_download(name, allow_patterns=wanted))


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
