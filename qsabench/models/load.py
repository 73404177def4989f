"""What MODEL names: a language model for mlx-lm, or `FILE.py:FUNCTION`."""

import ast
import copy
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from qsabench.arrays import seed_generators
from qsabench.base.counting import ceil_div
from qsabench.base.errors import InputError, unknown
from qsabench.importing.file import blaming, import_file
from qsabench.models.checkpoint import Access, Checkpoint
from qsabench.models.libraries import as_model, is_torch

DEFAULT_TEXT_FILE = Path(__file__).with_name("prompt.txt")
_EXPECTED = "a module or a function, and a tuple or a dict of its inputs, as in `return block, (x,)`"
# The prompts of a batch begin this many tokens apart in the story.
_ROWS_APART = 37
# Multiples of this spread evenly over a text, however many there are.
_GOLDEN = (5**0.5 - 1) / 2
# In characters. It keeps a whole book from being tokenised for one prompt.
_LONGEST_TOKEN = 256
_FUNCTION = re.compile(r"(?P<file>.*?):(?P<name>[^:(/]*)(?P<arguments>\(.*)?", re.DOTALL)


@dataclass(frozen=True)
class Loaded:
    """`model` has not read its weights yet. `build` makes it once more."""

    name: str
    model: Any
    build: Callable[[], Any]

    def require_mlx(self, work: str) -> None:
        if is_torch(self.model):
            raise InputError(f"{self.name} is a torch module, and only an MLX one can be {work}.")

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
    keywords: dict[str, Any]
    # The inputs and keywords that the user's function gives under a seed.
    draw: Callable[[int], tuple[tuple[Any, ...], dict[str, Any]]]


@dataclass(frozen=True)
class LanguageModel(Loaded):
    """It reads the user's `text`, or else a built-in story. Each `passage` begins at another word."""

    checkpoint: Checkpoint
    config: dict[str, Any]
    text: str | None = None
    passage: int = 0

    @cached_property
    def vocabulary(self) -> int:
        """A configuration may leave it to the architecture."""
        stated = self.config.get("vocab_size") or (self.config.get("text_config") or {}).get("vocab_size")
        return int(stated or self._logits.shape[-1])

    @property
    def logits_dtype(self) -> mx.Dtype:
        return self._logits.dtype

    @cached_property
    def _logits(self) -> mx.array:
        """Those of one token, which are never evaluated."""
        from mlx_lm.models.cache import make_prompt_cache

        logits: mx.array = self.model(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(self.model))
        return logits

    @cached_property
    def tokenizer(self) -> Any:
        return self.checkpoint.read_tokenizer()

    def tokens(self, count: int, batch: int = 1) -> mx.array:
        """[batch, count] ids of its text, repeated as needed. Without a tokenizer, random ones."""
        if not self.tokenizer:
            return mx.random.randint(0, self.vocabulary, (batch, count), key=mx.random.key(self.passage))
        text = self.text or DEFAULT_TEXT_FILE.read_text("utf-8")
        if at := int(self.passage * _GOLDEN % 1 * len(text)):
            at = text.rfind(" ", max(at - _LONGEST_TOKEN, 0), at) + 1 or at
            text = f"{text[at:]} {text[:at]}"
        story = self.tokenizer.encode(text[: _LONGEST_TOKEN * (count + batch * _ROWS_APART)])
        starts = [row * _ROWS_APART % len(story) for row in range(batch)]
        return mx.concatenate([repeated(story[at:] + story[:at], count) for at in starts]) % self.vocabulary

    def fits(self, tokens: int) -> bool:
        """A learned position table has `n_positions` rows, and MLX would silently read past its end."""
        return bool(tokens <= self.config.get("n_positions", tokens))

    def check_fits(self, tokens: int, flags: str) -> None:
        if not self.fits(tokens):
            most = self.config["n_positions"]
            raise InputError(f"{self.name} takes at most {most} tokens, and this is {tokens}. Lower {flags}.")


def repeated(ids: list[int], count: int) -> mx.array:
    return mx.array((ids * ceil_div(count, len(ids)))[:count])[None]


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
    parts = _FUNCTION.fullmatch(target)
    file, name, written = parts.groups("") if parts else (target, "", "")
    args, kwargs = _literals(written or "()", f"{file}:{name}")
    module = import_file(file)
    names = vars(module)
    if not callable(function := names.get(name)):
        own = [key for key, x in names.items() if inspect.isfunction(x) and x.__module__ == module.__name__]
        if not own:
            raise InputError(f"{file} defines no function. Add one that returns {_EXPECTED}.")
        if not name:
            raise InputError(f"{file}: name a function, as in {file}:{own[-1]}. It has: {', '.join(own)}.")
        raise unknown("function", name, own, file)

    def build(seed: int = 0) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        seed_generators(seed)
        with blaming(f"{target} failed" if written else f"{target} failed when called with no arguments"):
            made = function(*copy.deepcopy(args), **copy.deepcopy(kwargs))
        match made:
            case (model, tuple() | list() as inputs) if _is_model(model):
                return as_model(model), tuple(inputs), {}
            case (model, dict() as keywords) if _is_model(model) and not _is_model(keywords):
                return as_model(model), (), keywords
            case (model, tuple() | list() as inputs, dict() as keywords) if _is_model(model):
                return as_model(model), tuple(inputs), keywords
        kinds = f"({', '.join(type(x).__name__ for x in made[:6])})" if isinstance(made, tuple) else None
        raise InputError(f"{target} returned {kinds or type(made).__name__}, and should return {_EXPECTED}.")

    model, inputs, keywords = build()
    return ModuleWithInputs(
        f"{Path(file).name}:{name}", model, lambda: build()[0], inputs, keywords, lambda seed: build(seed)[1:]
    )


def _is_model(value: Any) -> bool:
    return callable(value) or hasattr(value, "named_modules")


def _literals(written: str, function: str) -> tuple[list[Any], dict[str, Any]]:
    """The arguments in `written`, such as `(2, dtype="float16")`."""
    with suppress(SyntaxError, ValueError, TypeError):
        match ast.parse(f"f{written}", mode="eval").body:
            case ast.Call(ast.Name(), args, keywords) if all(each.arg for each in keywords):
                named = {str(each.arg): ast.literal_eval(each.value) for each in keywords}
                return list(map(ast.literal_eval, args)), named
    raise InputError(
        f"{function}: cannot read the arguments {written}. Write Python literals, and quote the whole for "
        f"the shell, as in '{function}(depth=2, dtype=\"float16\")'."
    )
