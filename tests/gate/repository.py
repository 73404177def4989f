"""Small git repositories to gate."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

from tests.conftest import BORROWED, Cli

# Wide enough that no machine's noise reaches it. The slowdowns in these tests are far larger.
WIDE = ("--threshold", "100", "--blocks", "2", "--warmup", "1")

BENCHMARK = """
    import numpy as np
    import qsabench
    from project import kernel

    @qsabench.benchmark()
    def work():
        return qsabench.Case(inputs=(np.arange(8.0),), control=kernel.run)
"""


def kernel(factor):
    return f"def run(x):\n    return x * {factor}\n"


class Repository(Cli):
    """The command runs in the checkout, with a temporary folder of its own beside that."""

    def __init__(self, folder, files=None):
        super().__init__(folder / "my checkout é")
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self.folder.mkdir()
        if files:
            self.git("init", "-q")
            self.commit(files)

    def git(self, *arguments):
        settings = ["user.name=qsabench", "user.email=qsabench@example.invalid", "protocol.file.allow=always"]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
        return subprocess.run(
            ["git", *(word for each in settings for word in ("-c", each)), *arguments],
            cwd=self.folder,
            env=environment | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_OPTIONAL_LOCKS": "0"},
            check=True,
            capture_output=True,
            encoding="utf-8",
        ).stdout.strip()

    def commit(self, files):
        for name, text in files.items():
            self.write(name, text)
        self.git("add", ".")
        self.git("commit", "-qm", "Change the files")

    def start(self, *arguments, env=None, **options):
        return super().start(*arguments, env={"TMPDIR": str(self.scratch), **(env or {})}, **options)

    def contents(self):
        """Every file, git's own included."""
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def make_environment(folder):
    """A virtual environment that also sees this one's libraries. Returns its Python and site-packages."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    own = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (packages / "libraries.pth").write_text("\n".join([*BORROWED, own]))
    return Path(folder, "bin", "python"), packages


def rows_of(comparison):
    return {row["id"]: row for row in comparison["rows"]}
