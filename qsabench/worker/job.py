"""A target and the flags, resolved into everything that a worker needs."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from qsabench.base.privacy import public_path
from qsabench.result.schema import JobSelection
from qsabench.result.settings import Settings
from qsabench.suites import SUITES


class Job(BaseModel):
    """`suite` is a built-in suite's name or a Python file's path. With `tuning`, `tune_cases` apply.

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

    @property
    def selection(self) -> JobSelection:
        # Through JSON, as a saved result has it, where an infinity can only be text.
        text = self.model_dump_json(include={"params", "tolerance", "tensor_names"})
        chosen = json.loads(text, parse_constant=lambda name: str(float(name)))
        chosen["params"] = {key: _public(value) for key, value in chosen["params"].items()}
        return JobSelection(target=public_path(self.target), **chosen)


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [text for item in items for text in _texts_in(item)]
    return [value] if isinstance(value, str) else []


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_public, value))
    return public_path(value) if isinstance(value, str) else value
