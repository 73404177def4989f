"""The two trees of a gate, and which of the other side's files this side must do without."""

from dataclasses import dataclass
from pathlib import Path

from qsabench.base.paths import paths_in, within
from qsabench.importing.installed import is_installed

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Tree:
    """One side of a gate takes the project from `own`, and from `other` only what lies in `shared`.

    `log` is a scratch file for the paths that its child processes use.
    """

    own: str
    other: str
    checkout: str
    shared: tuple[str, ...] = ()
    log: str | None = None

    def twin(self, path: str | Path) -> Path | None:
        """This side's place for `path`, if that belongs to the other side's project."""
        inner = within(path, self.other)
        if inner is None or any(within(path, each) for each in self.shared):
            return None
        # The export lies inside the checkout if the temporary folder does.
        if within(self.own, self.other) and within(path, self.own):
            return None
        folders = [Path(self.other, each) for each in (inner, *inner.parents) if each.parts]
        if any(_exists(folder / mark) for folder in folders for mark in _ENVIRONMENT_MARKS):
            return None
        twin = self.own / inner
        return None if is_installed(self.other / inner) and not _exists(twin) else twin

    def redirected(self, text: str) -> str:
        """A variable or a command, with this side's twin in place of each of the other side's paths."""
        for start, end in reversed(list(paths_in(text))):
            if twin := self.twin(text[start:end]):
                text = f"{text[:start]}{twin}{'/' if text[end - 1] == '/' else ''}{text[end:]}"
        return text


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # A name that is too long, or a folder that may not be read.
        return False
