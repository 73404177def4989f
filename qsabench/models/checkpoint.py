"""A language model's files: finding them, and reading them without running their Python unasked."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qsabench.base.errors import InputError, describe, missing_extra
from qsabench.importing.file import blaming

_DATA_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
_CONSENT = (
    "If you trust its authors, give --trust-remote-code, or --set trust_remote_code=true to `run` and `gate`."
)


@dataclass(frozen=True)
class Access:
    """How a checkpoint is opened: whether its own Python may run, and its revision on Hugging Face."""

    trust_remote_code: bool = False
    revision: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Access":
        trusted, revision = settings.get("trust_remote_code", False), settings.get("revision")
        if not isinstance(trusted, bool):
            raise InputError(f"trust_remote_code should be true or false, not {trusted!r}.")
        # --set reads a commit that has only digits as a number.
        if revision == "" or type(revision) not in (str, int, type(None)):
            raise InputError(f"revision should be a branch, a tag or a commit in quotes, not {revision!r}.")
        return cls(trusted, None if revision is None else str(revision))

    def refuse_revision(self, source: str) -> None:
        if self.revision:
            raise InputError(f"A revision is for a name on Hugging Face, and {source} is on this machine.")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    is_trusted: bool

    @classmethod
    def find(cls, source: str, access: Access) -> "Checkpoint":
        """The folder `source`, or else that name's download from Hugging Face."""
        try:
            import mlx_lm.utils  # noqa: F401
        except ImportError:
            raise missing_extra("A language model", "capture") from None
        folder = Path(source).expanduser()
        if source.startswith((".", "/", "~")) and not folder.is_dir():
            raise InputError(f"{source}: no such folder. Give a model's folder, or its name on Hugging Face.")
        if folder.exists():
            access.refuse_revision(source)
            return cls(folder.resolve().name, folder.resolve(), access.trust_remote_code)
        try:
            return cls(source, _downloaded(source, access).resolve(), access.trust_remote_code)
        except Exception as error:  # The hub has errors of its own.
            raise _unloadable(source, error) from None

    def read_model(self) -> tuple[Any, dict[str, Any]]:
        """The model, whose weights are not read yet, and its configuration."""
        from mlx_lm.utils import load_config, load_model

        # Some versions of mlx-lm run this file unasked, so the refusal cannot be left to it.
        try:
            own_file = load_config(self.folder).get("model_file")
            if own_file is None or self.is_trusted:
                asks = "trust_remote_code" in inspect.signature(load_model).parameters
                consent = {"trust_remote_code": self.is_trusted} if asks else {}
                model, config = load_model(self.folder, lazy=True, **consent)
                return model, config
        except Exception as error:
            raise _unloadable(self.name, error) from None
        raise InputError(f"{self.name} needs its own Python file {own_file!r} to be run. {_CONSENT}")

    def read_tokenizer(self) -> Any:
        """None if the folder has none, as one with random weights may not."""
        from mlx_lm.utils import load_tokenizer

        if not any(self.folder.glob("*token*")) and not any(self.folder.glob("vocab*")):
            return None
        with blaming(f"The tokenizer of {self.name} could not be loaded"):
            try:
                return load_tokenizer(self.folder, {"trust_remote_code": self.is_trusted})
            except ValueError as error:
                if "trust_remote_code" not in str(error):
                    raise
        raise InputError(f"The tokenizer of {self.name} needs its own Python to be run. {_CONSENT}")


def _downloaded(name: str, access: Access) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache, utils

    # A worker's output is passed on line by line, which a progress bar does not survive.
    utils.disable_progress_bars()
    if not isinstance(try_to_load_from_cache(name, "config.json", revision=access.revision), str):
        print(f"Fetching {name} from Hugging Face...", file=sys.stderr, flush=True)
    wanted = [*_DATA_FILES, "*.py"] if access.trust_remote_code else _DATA_FILES
    return Path(snapshot_download(name, revision=access.revision, allow_patterns=wanted))


def _unloadable(source: str, error: Exception) -> InputError:
    cause = describe(error).splitlines()[0].rstrip(": ")
    return InputError(
        f"{source}: cannot load the model ({cause}). Give a Hugging Face "
        "name, or a folder with config.json and safetensors weights, of a kind that mlx-lm supports."
    )
