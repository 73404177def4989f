"""The settings of the `model` suite, checked and loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError, unknown
from qsabench.base.files import read_text, reading
from qsabench.case.tolerance import Tolerance
from qsabench.models.checkpoint import Access
from qsabench.models.fresh import vary_constant_weights
from qsabench.models.libraries import is_torch
from qsabench.models.load import LanguageModel, ModuleWithInputs, load, names_a_function
from qsabench.models.shelf import scratch
from qsabench.models.sweep import keywords_for
from qsabench.models.variant import Patch, check_memory, patch_in

Model = LanguageModel | ModuleWithInputs
# These are files like any other patch, since the kernels that they use may not be imported from here.
BUILT_IN_PATCHES = {
    name: str(Path(__file__).parents[1] / "suites" / "patches" / f"{name}.py")
    for name in ("accelerate", "int8")
}


@dataclass(frozen=True)
class ModelRequest:
    """A model with its `patches` and the `others` to compare it against, by their variants' names.

    `tolerance` is the user's own. `varied` counts the constant weights that were given values.
    `keywords` are those of each of a patch's trials. Only a user's patch `may_leave_traces` in its process.
    """

    loaded: Model
    patches: dict[str, Patch]
    others: dict[str, Model]
    tolerance: Tolerance | None = None
    keywords: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    may_leave_traces: bool = True
    varied: int = 0
    scratch: Path = field(default_factory=scratch)

    @property
    def note_on_weights(self) -> str | None:
        if not self.varied:
            return None
        return f"Both sides have random values in place of constant weights, in {self.varied:,} arrays."

    def with_varied_weights(self) -> "ModelRequest":
        """Two models may hold one weight under unlike names, so theirs stay as they are."""
        if self.others or is_torch(self.loaded.model):
            return self
        return replace(self, varied=vary_constant_weights(self.loaded.model, by_path=bool(self.patches)))

    @classmethod
    def of(cls, settings: Mapping[str, Any], tolerance: Tolerance | None = None) -> "ModelRequest":
        if not isinstance(source := settings.get("model"), str) or not source:
            raise InputError(
                "Name one model: `qsabench model MODEL`, or --set model=MODEL for other commands."
            )
        files = list(map(patch_file, _texts(settings, "patch")))
        against = _texts(settings, "against")
        for file in files:
            with reading(Path(file)):
                Path(file).open("rb").close()
        names = [*(Path(file).stem for file in files), *map(_short_name, against)]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"Two candidates would be called {repeated}. Rename one of them.")
        if names_a_function(source) and settings.keys() & {"prefill", "decode", "batch"}:
            raise InputError(
                f"prefill, decode and batch are for language models. {source} gives its own inputs."
            )
        keywords = keywords_for(files, settings.get("sweep", {}))
        loaded = load(source, access := Access.of(settings))
        if "text" in settings:
            loaded = _with_text(loaded, Path(str(settings["text"])))
        others = {_short_name(each): load(each, Access(access.trust_remote_code)) for each in against}
        if files:
            loaded.require_mlx("patched")
        check_memory(loaded, *others.values())
        for other in others.values():
            if getattr(other, "vocabulary", None) != getattr(loaded, "vocabulary", None):
                raise InputError(
                    f"{other.name} and {loaded.name} differ in vocabulary, so they cannot be compared."
                )
        patches = {Path(file).stem: patch_in(file) for file in files}
        may_leave_traces = not set(files) <= set(BUILT_IN_PATCHES.values())
        return cls(loaded, patches, others, tolerance, keywords, may_leave_traces)


def patch_file(name: str) -> str:
    """The file of a patch that is named by its path, or as a built-in one."""
    if name not in BUILT_IN_PATCHES and name.isidentifier() and not Path(name).exists():
        raise unknown("patch", name, BUILT_IN_PATCHES)
    return BUILT_IN_PATCHES.get(name, name)


def _with_text(loaded: Model, file: Path) -> LanguageModel:
    if not isinstance(loaded, LanguageModel) or not loaded.tokenizer:
        raise InputError(f"--text is for a language model with a tokenizer, which {loaded.name} is not.")
    if not (text := read_text(file, limit_mib=256).replace("\r\n", "\n")).strip():
        raise InputError(f"{file} has no text. Give --text a file with some.")
    return replace(loaded, text=text)


def _texts(settings: Mapping[str, Any], key: str) -> list[str]:
    values = value if isinstance(value := settings.get(key, []), list) else [value]
    if not all(isinstance(each, str) and each for each in values):
        raise InputError(f'{key} should be a name or a list of names, such as ["a", "b"], not {value!r}.')
    return list(dict.fromkeys(values))


def _short_name(source: str) -> str:
    return (
        source.partition("(")[0].rpartition(":")[2]
        if names_a_function(source)
        else Path(source).resolve().name
    )
