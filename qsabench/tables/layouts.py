"""The three layouts of vLLM's config files, to and from platform -> key -> config."""

import reprlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from qsabench.base.errors import InputError
from qsabench.base.files import read_text
from qsabench.base.json_text import parse_json
from qsabench.tables.keys import DEFAULT_KEY, decode_key, encode_key, is_key
from qsabench.tables.known_schemas import KNOWN_SCHEMAS
from qsabench.tables.table import locating_errors

_LARGEST_FILE_MIB = 64


@dataclass(frozen=True)
class Document:
    """One file. In the layouts `keys` and `list` it has one platform, which its name gives.

    `listed` has a list's keys as they were written, since a shape holds a bool or a list as text.
    """

    layout: Literal["platforms", "keys", "list"]
    platforms: dict[str, dict[str, Any]]
    listed: dict[str, dict[str, Any]] = field(default_factory=dict)

    def to_json(self) -> Any:
        if self.layout == "platforms":
            return self.platforms
        (configs,) = self.platforms.values()
        if self.layout == "keys":
            return configs
        return [
            {"key": self.listed.get(key, decode_key(key)), "config": config}
            for key, config in configs.items()
        ]


def read_json(path: Path) -> Any:
    return parse_json(read_text(path, _LARGEST_FILE_MIB), str(path), "It is no config table.", strict=True)


def is_result(data: object) -> bool:
    """Whether this is a saved result, such as the evidence that lies beside a tuned table."""
    return isinstance(data, dict) and isinstance(data.get("trials"), list)


def recognise(path: Path, data: object) -> Document:
    if is_result(data):
        raise InputError(f"{path} is a result, not a config table.")
    if isinstance(data, list):
        return _from_list(path, data)
    if not isinstance(data, dict):
        raise InputError(f"{path} is no config table: it should hold an object or a list.")
    if _has_one_platform(data):
        return Document("keys", {path.stem: data})
    if any(key.isdigit() and _is_config(value) for key, value in data.items()):
        raise InputError(
            f"{path} is a Triton table keyed by batch size alone, as vLLM's and SGLang's MoE tables are. "
            "qsabench reads keys that name their axes: write `numtokens_64` for `64`."
        )
    for platform, configs in data.items():
        if not isinstance(configs, dict):
            raise InputError(
                f"{path} is no config table: platform {platform!r} should hold an object of shape keys and "
                f"configs, not {reprlib.repr(configs)}."
            )
    return Document("platforms", data)


def _has_one_platform(data: dict[str, Any]) -> bool:
    """Whether the top level has shape keys. A platform can read as a key, so the next level decides first."""
    below = (item for value in data.values() if isinstance(value, dict) for item in value.items())
    if any(isinstance(config, dict) and is_key(key) for key, config in below):
        return False
    return DEFAULT_KEY in data or any(value != {} and is_key(key) for key, value in data.items())


def _is_config(value: object) -> bool:
    """Whether this is a config, and not a platform's section, which has shape keys."""
    return isinstance(value, dict) and bool(value) and not any(map(is_key, value))


def _from_list(path: Path, items: list[Any]) -> Document:
    configs, listed, axes = {}, {}, tuple[str, ...]()
    for number, item in enumerate(items, start=1):
        if not (isinstance(item, dict) and item.keys() == {"key", "config"}):
            raise InputError(
                f'{path}: platform {path.stem!r}, entry {number} should be an object of "key" and "config", '
                f"not {reprlib.repr(item)}."
            )
        with locating_errors(str(path), path.stem, item["key"]):
            if not isinstance(item["key"], dict):
                raise InputError('a key in a list should be an object, such as {"numtokens": 8}.')
            # The lookup rule depends on the order of the axes, which a JSON object need not keep.
            if item["key"] and set(item["key"]) != set(axes):
                known = (schema.axes for schema in KNOWN_SCHEMAS if set(schema.axes) == set(item["key"]))
                axes = next(known, tuple(item["key"]))
            if (key := encode_key({name: item["key"][name] for name in axes if item["key"]})) in configs:
                raise InputError("it appears twice. Keep one of the two.")
        configs[key], listed[key] = item["config"], item["key"]
    return Document("list", {path.stem: configs}, listed)
