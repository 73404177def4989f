"""Finding the base's commit of a submodule, which may since have been bumped, moved or removed."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from qsabench.jobs.gate.git import GitError, git

# The settings that let a fetch through, such as the token that a CI system leaves in a repository.
_ACCESS = ("http.", "url.", "credential.", "protocol.", "core.sshcommand")


@dataclass(frozen=True)
class Clone:
    """A repository's git folder, and the head's files of it if they are checked out."""

    store: Path
    checkout: Path | None

    @classmethod
    def at(cls, checkout: Path) -> "Clone":
        return cls(Path(git(checkout, "rev-parse", "--absolute-git-dir")), checkout)

    def ask(self, *arguments: str) -> str:
        """git's answer, or nothing if it fails."""
        try:
            # A removed submodule's own work tree is gone.
            return git(self.store, "--git-dir=.", "--work-tree=.", *arguments)
        except GitError:
            return ""

    def settings(self, *source: str) -> dict[str, str]:
        entries = self.ask("config", *source, "--list", "-z").split("\0")
        return {key: value for key, _, value in (entry.partition("\n") for entry in entries) if key}


class Submodule:
    """The one at `path` in the `revision` of `parent`."""

    def __init__(self, parent: Clone, revision: str, path: str) -> None:
        listed = parent.settings("--blob", f"{revision}:.gitmodules")
        name = next((key for key, value in listed.items() if key.endswith(".path") and value == path), "")
        section = name.removesuffix(".path")
        now = parent.settings("--file", str(parent.checkout / ".gitmodules")) if parent.checkout else {}
        url = listed.get(f"{section}.url")
        same = [section, *(key.removesuffix(".url") for key, value in now.items() if value == url)]
        paths = [*(now[f"{each}.path"] for each in same if f"{each}.path" in now), path]
        folders = [parent.checkout / each for each in paths] if parent.checkout else []
        self._parent, self._section, self._url = parent, section, url
        self._clones = [Clone.at(folder) for folder in folders if (folder / ".git").exists()]
        self.is_in_head = bool(self._clones)
        # The head does without it, so the base must too. A link with no URL was committed by accident.
        self.is_left_out = not self.is_in_head and (len(paths) > 1 or url is None)
        if section and (kept := parent.store / "modules" / section.removeprefix("submodule.")).is_dir():
            self._clones.append(Clone(kept, None))

    def clone_with(self, commit: str, scratch: Path) -> Clone:
        """A clone that has `commit`: one of the user's own, or else a new one into which it is fetched."""
        checkout = self._clones[0].checkout if self._clones else None
        for clone in self._clones:
            if clone.ask("cat-file", "-t", commit) == "commit":
                return Clone(clone.store, checkout)
        problem = GitError("it has no URL")
        for url, variables in self._sources():
            try:
                return Clone(_fetch(url, commit, scratch, variables), checkout)
            except GitError as error:
                problem = error
        raise problem

    def _sources(self) -> list[tuple[str, dict[str, str]]]:
        settings = [clone.settings("--local", "--includes") for clone in (self._parent, *self._clones)]
        access = {key: value for each in settings for key, value in each.items() if key.startswith(_ACCESS)}
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        variables = {"GIT_CONFIG_COUNT": str(first + len(access)), "GIT_TERMINAL_PROMPT": "0"}
        for number, (key, value) in enumerate(access.items(), first):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        known = [
            settings[0].get(f"{self._section}.url"),
            *(each.get("remote.origin.url") for each in settings[1:]),
        ]
        sources = [(url, variables) for url in dict.fromkeys(known) if url]
        if self._url:
            origin = settings[0].get("remote.origin.url", str(self._parent.checkout))
            # As for `git submodule`, a URL from a commit may use fewer protocols than one that the user gave.
            sources.append((_absolute(self._url, origin), variables | {"GIT_PROTOCOL_FROM_USER": "0"}))
        return sources


def _absolute(url: str, origin: str) -> str:
    if not url.startswith(("./", "../")):
        return url
    origin = origin.rstrip("/") + "/"
    while url.startswith(("./", "../")):
        step, _, url = url.partition("/")
        if step == "..":
            origin = origin[: max(origin.rfind("/", 0, -1), origin.rfind(":", 0, -1)) + 1]
    return origin + url


def _fetch(url: str, commit: str, scratch: Path, variables: dict[str, str]) -> Path:
    store = Path(tempfile.mkdtemp(dir=scratch))
    git(store, "init", "--quiet", "--bare", f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}")
    git(store, "--git-dir=.", "config", "remote.origin.url", url)
    fetch = ("--git-dir=.", "fetch", "--quiet", "--no-tags")
    try:
        git(store, *fetch, "--depth=1", "origin", commit, variables=variables)
    except GitError:  # Not every server hands out a commit by its hash.
        git(store, *fetch, "origin", "+refs/*:refs/*", variables=variables)
        git(store, "--git-dir=.", "cat-file", "-e", f"{commit}^{{commit}}")
    return store
