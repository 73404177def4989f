"""Results get pasted in public, so they carry no home path or user name."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

HOME = "<home>"


def scrub(text: str) -> str:
    """`text` with paths made relative to the working folder or to ~, and fit to encode as UTF-8."""
    text = _renamed(_renamed(text, Path.cwd(), "."), Path.home(), "~")
    return _encodable(re.sub(r"(?<![\w.])/(?:home|Users)/[^/\s]+", "~", text))


def without_home(text: str) -> str:
    """Unlike `scrub`, this can be undone, and does not depend on the working folder."""
    return _encodable(_renamed(_renamed(text, Path.home().resolve(), HOME), Path.home(), HOME))


def public_path(argument: str) -> str:
    """Make an absolute path in `argument` relative to the working folder, or else keep only its last part."""
    flag, equals, value = argument.rpartition("=")
    path = Path(value)
    if path.is_absolute():
        inside = path.is_relative_to(Path.cwd())
        value = os.fspath(path.relative_to(Path.cwd())) if inside else path.name
    return scrub(flag + equals + value)


def public_command(arguments: Sequence[str]) -> list[str]:
    """A command line without private paths, or the values of environment variables, which may be secrets."""
    words = ["qsabench"]
    for argument in arguments:
        if words[-1] in ("--base-env", "--head-env") or re.match("--(base|head)-env=", argument):
            argument = re.sub(r"^((--\w+-env=)?[^=]*=).*", r"\1...", argument, flags=re.DOTALL)
        words.append(public_path(argument))
    return words


def _renamed(text: str, folder: Path, name: str) -> str:
    is_root = len(folder.parts) <= 1
    return text if is_root else re.sub(rf"(?<![\w.]){re.escape(str(folder))}(?![\w.-])", name, text)


def _encodable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
