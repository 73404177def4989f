"""What may be recorded of paths, URLs and messages, given that results get pasted in public.

Each keeps only its parts that are known to be safe: a path its place in the project or else its last name,
and a URL its host and file name.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path

from qsabench.base.paths import paths_in

HIDDEN = "..."

_URL = re.compile(r"\b([a-zA-Z][\w+.-]{0,30})://([^\s'\"<>]*[^\s'\"<>.,;:)\]])")
_HOST_AND_FILE = re.compile(
    r"(?:[^?#]*@)?(?P<host>[\w.-]*(?::\d+)?)(?:/(?:[^?#]*/)?(?:(?P<file>[\w.+-]+\.\w{1,11})|[^?#/]*))?([?#].*)?"
)
# A path that leaves the working folder. It may follow a compiler's flag, such as -I.
_PATH_START = re.compile(r"(?:(?<![\w./~*)\]}>-])|(?<=\s-[A-Za-z]))(?:~\w*|\.\.|\./\.\.|\$HOME)?/(?=[\w.])")
_PATH_REST = re.compile(r"(?:[^\s'\"`,;:<>|]*/)*[^\s'\"`,;:<>|()\[\]{}]*")
_WORDS = re.compile(r"(?:(?:[A-Z]?[a-z]{1,15}\d{0,2}|\d{1,8})(?:[\W_]|$)|[\W_])*")
_SECRET_NAME = re.compile(
    r"token(?!s|izer)|secret|passw|pwd|credential|auth(?!or)|api.?key|_key$", re.IGNORECASE
)
# A shorter text is no secret, and would be found inside any message.
_SHORTEST_SECRET = 6


def public_path(text: str) -> str:
    """A file or folder that the user named: relative to the working folder, or else its last name."""
    if "://" in text:
        return _public_urls(text)
    if text.startswith(("/", "~")) or ".." in Path(text).parts:
        path, project = Path(os.path.abspath(os.path.expanduser(text))), _project()  # noqa: PTH100, PTH111
        text = str(path.relative_to(project)) if project and path.is_relative_to(project) else _name(text)
    return _encodable(text)


def public_text(text: str) -> str:
    """`text` with only the public parts of its URLs and paths. Applying this twice changes nothing more."""
    if "/" not in text:
        return _encodable(text)
    text = _public_urls(text)
    if project := _project():
        text = re.sub(rf"(?<![\w.]){re.escape(str(project))}(?![\w.-])", ".", text)
    done = ""
    while start := _PATH_START.search(text):
        before, rest = text[: start.start()], text[start.start() :]
        path = rest[: _path_length(rest, before[-1:])]
        # With one name, it is as likely to be a unit or a closing tag.
        is_bare = path.rstrip("/").rfind("/") == 0
        done += before + (path if is_bare else f"{HIDDEN}/{_name(path)}")
        text = rest[len(path) :]
    return _encodable(done + text)


def scrub(message: str, private: Iterable[str] = (), variables: Mapping[str, str] = os.environ) -> str:
    """A message from the user's code, without the `private` texts or the values of environment variables.

    A variable's value stays if it is plain words, unless the variable's name says that it is a secret.
    """
    stand_ins = {
        value: f"${name}"
        for name, value in variables.items()
        if value in message and not os.path.exists(value) and (is_secret_name(name) or not are_words(value))  # noqa: PTH110
    }
    for text in private:
        # The code may have split a header or a command, and repeat only a part of it.
        parts = [part for part in re.split(r"[\s=:@&?,;'\"]", text) if not are_words(part)]
        stand_ins |= dict.fromkeys([text, *parts], HIDDEN)
    for text in sorted(stand_ins, key=len, reverse=True):
        if len(text) >= _SHORTEST_SECRET and not text.startswith("/"):
            message = re.sub(rf"(?<![^\W_]){re.escape(text)}(?![^\W_])", stand_ins[text], message)
    return public_text(message)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


@cache
def fingerprint(text: str) -> str:
    """Stands for a text that is not recorded, so that a change shows. It is slow, to hinder guessing."""
    digest = hashlib.pbkdf2_hmac("sha256", _encodable(text).encode(), b"qsabench", 50_000)
    return f"#{digest.hex()[:8]}"


def are_words(text: str) -> bool:
    """Whether `text` has only words and numbers as people write them, such as float16 or max-autotune."""
    return bool(_WORDS.fullmatch(text))


def _project() -> Path | None:
    """The working folder, unless it is so high up that paths inside it would name the user."""
    folder = Path.cwd()
    return None if folder in _home().parents or not folder.name else folder


def _home() -> Path:
    return Path(os.path.expanduser("~"))  # noqa: PTH111 - unlike Path.home, it allows a user without one


def _name(path: str) -> str:
    """The last name of a path, unless it is a user's."""
    last = Path(os.path.expanduser(path))  # noqa: PTH111 - unlike Path's, it takes an unknown user
    is_user = last.parent.name in ("home", "Users") or last.name == _home().name
    return "~" if is_user else last.name or HIDDEN


def _path_length(text: str, quote: str) -> int:
    """How much of `text` is the path that it starts with. A folder's name may hold spaces and commas."""
    if quote and quote in "'\"`" and quote in (line := text.partition("\n")[0]):
        return line.index(quote)
    start, end = next(paths_in(text), (0, 0))
    rest = _PATH_REST.match(text, end if start == 0 else 0)
    assert rest
    return rest.end()


def _public_urls(text: str) -> str:
    def public(url: re.Match[str]) -> str:
        parts = _HOST_AND_FILE.fullmatch(url[2])
        if not parts:
            return f"{url[1]}://{HIDDEN}"
        return f"{url[1]}://{parts['host']}" + (f"/{HIDDEN}/{parts['file']}" if parts["file"] else "")

    return _URL.sub(public, text)


def _encodable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()
