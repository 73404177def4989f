"""A target and the flags, resolved into everything that a worker needs."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

from qsabench.base.privacy import are_words, fingerprint, public_path
from qsabench.capture.recipe import Recipe
from qsabench.result.schema import BACKENDS, JobSelection
from qsabench.result.settings import Settings
from qsabench.result.trial import Trial
from qsabench.suites import SUITES

_ON_A_HUB = re.compile(r"[\w.-]+/[\w.-]+|[0-9a-f]{40}")


class Job(BaseModel):
    """A target with its flags. `suite` is built in or a file's path, and `tuning` selects `tune_cases`.

    Where a gate's sides differ in what is installed, the project's folders must not hide that: they come
    after the folder `packages`, and with `installed_first` after the whole environment.
    """

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    target: str
    suite: str
    description: str = ""
    capture: str | None = None
    # The built-in capture that takes the place of `capture` on a GPU.
    gpu_capture: str | None = None
    variants: list[str] = []
    filters: list[str] = []
    params: dict[str, Any] = {}
    tensor_names: dict[str, str] = {}
    tolerance: dict[str, Any] | None = None
    settings: Settings = Settings()
    tuning: bool = False
    packages: str | None = None
    installed_first: bool = False

    @property
    def file(self) -> Path | None:
        return None if self.suite in SUITES else Path(self.suite)

    @property
    def inputs(self) -> list[str]:
        """Every text of the job that may name a file which it reads, as in `FILE.py:FUNCTION`."""
        texts = [self.target, self.suite, *_texts_in([self.capture, self.params])]
        return [*texts, *(text.rpartition(":")[0] for text in texts if ":" in text)]

    @property
    def name(self) -> str:
        return Path(self.target).stem

    def selection(self, trials: Sequence[Trial] = ()) -> JobSelection:
        """What a result records of the job."""
        chosen = {"params": self.public_params(trials), "tolerance": self.tolerance}
        # Through JSON, as a saved result has it, where an infinity can only be text.
        chosen = json.loads(to_json(chosen), parse_constant=lambda name: str(float(name)))
        return JobSelection(target=public_path(self.target), tensor_names=self.tensor_names, **chosen)

    def public_params(self, trials: Sequence[Trial] = ()) -> dict[str, Any]:
        """`params`, with a fingerprint in place of each text that is not known to be safe."""
        private = self.private_texts(trials)

        def public(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: public(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(public, value))
            if isinstance(value, str):
                return fingerprint(value) if value in private else public_path(value)
            return value

        return {key: public(value) for key, value in self.params.items()}

    def private_texts(self, trials: Sequence[Trial] = ()) -> set[str]:
        """The texts in `params` that may be secrets.

        A text is safe if it names a file, or if that benchmark's code, a capture's settings or the ids of
        `trials` have it anyway. For a built-in suite, so are plain words, and a model's name or commit.
        """
        texts = {text for text in _texts_in(self.params) if not _names_a_file(text)}
        if not self.file:
            texts = {text for text in texts if not are_words(text) and not _ON_A_HUB.fullmatch(text)}
        if not texts:
            return set()
        known = [*BACKENDS, *(str(field.annotation) for field in Recipe.model_fields.values())]
        known += _texts_in([trial.params for trial in trials])
        if self.file:
            with suppress(OSError):
                known.append(self.file.read_text("utf-8", "replace"))
        words = "\n".join(known)
        return {text for text in texts if not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", words)}


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def _names_a_file(text: str) -> bool:
    return any(os.path.exists(os.path.expanduser(name)) for name in (text, text.rpartition(":")[0]))  # noqa: PTH110, PTH111
