"""What one kind of table must hold, as data. The code that reads tables knows no kernel's rules."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from qsabench.base.errors import InputError


@dataclass(frozen=True, eq=False, kw_only=True)
class ConfigSchema:
    # The axes of its keys, in the order that the lookup rule needs.
    axes: tuple[str, ...]
    # The one field that every config has.
    required: str
    # For each field that has a meaning: a test of its value, and what the test asks for, in words.
    rules: Mapping[str, tuple[Callable[[Any], bool], str]]
    # The fields that the kernel acts on, by the start of a platform's name. The first match counts.
    used_fields: Mapping[str, tuple[str, ...]]

    def describes(self, axes: tuple[str, ...], configs: Iterable[Mapping[str, Any]]) -> bool:
        """Whether these entries are of this kind. A table with only `default` has no axes to go by."""
        return axes in (self.axes, ()) and any(self.required in config for config in configs)

    def check(self, config: Mapping[str, Any]) -> None:
        """Raise `InputError` for a config that breaks a rule. A field without a rule may hold anything."""
        if self.required not in config:
            raise InputError(f"{self.required} is missing.")
        for name, (is_valid, rule) in self.rules.items():
            if name in config and not is_valid(config[name]):
                raise InputError(f"{name} should be {rule}, but is {reprlib.repr(config[name])}.")

    def fields_used_on(self, platform: str) -> tuple[str, ...]:
        return next((fields for start, fields in self.used_fields.items() if platform.startswith(start)), ())
