"""The two sides of a gate: where each one's code is, and how its workers start."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO

from qsabench.base.errors import InputError
from qsabench.base.paths import within
from qsabench.base.privacy import public_path
from qsabench.jobs.flags import BUILTIN_CAPTURES, Flags, make_job
from qsabench.jobs.gate import export, packages, variables
from qsabench.jobs.progress import Progress
from qsabench.result.ids import wanted_values
from qsabench.worker.cleanup import CleanupShell
from qsabench.worker.client import WorkerClient
from qsabench.worker.job import Job
from qsabench.worker.process import Launch
from qsabench.worker.tree import Tree

_LAST_OUTPUT_S = 1.0
_ONLY_TRACKED = (
    "The base has only the files that git tracks. Build any others with --setup, "
    "or pass an input that both sides should read to --share."
)


@dataclass(frozen=True)
class Sides:
    """How the base differs from the head, and the command that builds each."""

    ref: str | None = None
    base_python: str | None = None
    base_env: Mapping[str, str] = field(default_factory=dict)
    head_env: Mapping[str, str] = field(default_factory=dict)
    setup: str | None = None
    base_with: Sequence[str] = ()
    shared: Sequence[str] = ()

    @property
    def differ_outside_git(self) -> bool:
        return bool(self.base_python or self.base_with or self.base_env or self.head_env)


@dataclass(frozen=True)
class WorkerPair:
    """The two sides' workers and names. `exported` is the folder of the base's files, if it has its own."""

    base: WorkerClient
    head: WorkerClient
    base_name: str = "base"
    head_name: str = "head"
    exported: Path | None = None


def make_pair(target: str, flags: Flags, sides: Sides, scratch: Path, progress: Progress) -> WorkerPair:
    """Export and build the sides. Their workers have not started yet."""
    if sides.ref is None and not sides.differ_outside_git:
        raise InputError(
            "A gate needs a base: give --base REF, or --base-with, --base-python, --base-env or --head-env."
        )
    if sides.shared and sides.ref is None:
        raise InputError("--share needs --base: without it, both sides already run in the same folder.")
    job, python = _anchored(make_job(target, flags)), _interpreter(sides.base_python)
    if sides.ref is None and (python or "PYTHONPATH" in {**sides.base_env, **sides.head_env}):
        job = job.model_copy(update={"installed_first": True})
    head_launch = Launch(environment=sides.head_env, show_output=progress.say)
    base_launch = replace(head_launch, python=python, environment=sides.base_env)
    base_job, base_tree, head_tree, exported = job, None, None, None
    names = ["", ""]
    if sides.ref is not None:
        checkout = export.checkout_of(Path(target).resolve().parent if Path(target).is_file() else Path.cwd())
        commit, exported = export.commit_of(checkout, sides.ref), scratch / "base" / checkout.name
        for warning in export.export(checkout, commit, exported, scratch / "index"):
            progress.warn(warning)
        folder = _twin(Path.cwd(), checkout, exported)
        folder.mkdir(parents=True, exist_ok=True)
        base_job = _base_job(job, flags, sides, checkout, exported)
        base_tree = replace(_base_tree(sides, base_job, checkout, exported), log=str(scratch / "reads"))
        head_tree = Tree(own=str(checkout), other=str(exported), checkout=str(checkout))
        base_launch = replace(base_launch, folder=folder)
        names = [
            sides.ref if commit.startswith(sides.ref) else f"{sides.ref} ({commit[:9]})",
            "the working tree",
        ]
    if sides.base_with:
        progress.say(f"Installing for the base: {' '.join(map(public_path, sides.base_with))}")
        installed = packages.install(sides.base_with, python or sys.executable, scratch / "packages")
        base_job = base_job.model_copy(update={"packages": str(installed)})
        if (installed / "qsabench").is_dir():
            base_launch = replace(base_launch, python=python or sys.executable)
    if sides.setup:
        base_command = base_tree.redirected(sides.setup) if base_tree else sides.setup
        progress.say("Setting up the base.")
        _set_up(base_command, "base", _as_base(base_launch, base_job, base_tree))
        progress.say("Setting up the head.")
        _set_up(sides.setup, "head", head_launch)
    base = WorkerClient(base_job, _as_base(base_launch, base_job, base_tree), base_tree)
    extras = ["another Python" if python else "", *map(public_path, sides.base_with)]
    base_name, head_name = _described(names[0], sides.base_env, *extras), _described(names[1], sides.head_env)
    return WorkerPair(base, WorkerClient(job, head_launch, head_tree), base_name, head_name, exported)


def _base_tree(sides: Sides, job: Job, checkout: Path, exported: Path) -> Tree:
    shared = variables.share(sides.shared, checkout, exported)
    capture = [] if job.capture is None or job.capture in BUILTIN_CAPTURES else [job.capture]
    heads = {**os.environ, **sides.head_env}
    base_only = [value for name, value in sides.base_env.items() if value != heads.get(name)]
    return variables.base_tree(checkout, exported, shared + capture, base_only)


def _as_base(launch: Launch, job: Job, tree: Tree | None) -> Launch:
    """`launch` with the base's own tree and packages in its variables."""
    environment = dict(launch.environment)
    if tree and launch.folder:
        environment = variables.base_variables(tree, environment, launch.folder)
    if job.packages:
        path = {**os.environ, **environment}.get("PYTHONPATH")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [job.packages, path]))
    return replace(launch, environment=environment)


def _base_job(head: Job, flags: Flags, sides: Sides, checkout: Path, exported: Path) -> Job:
    """The base's own copy of the target. A capture that is not in git serves both sides."""
    if not Path(head.target).is_file():
        if not sides.differ_outside_git and not _has_code_of(head, exported):
            raise InputError(
                f"{head.target} is built in, so both sides would run the same code and the gate could never "
                "fail. Gate a benchmark file or a model of this repository."
            )
        return head
    own = _twin(Path(head.target).resolve(), checkout, exported)
    if not own.is_file():
        raise InputError(
            f"{head.target} does not exist at {sides.ref}, so nothing can be matched. Commit it first."
        )
    try:
        job = _anchored(make_job(str(own), flags))
    except InputError as error:
        raise base_error(error, str(sides.ref), exported) from None
    if job.file and not within(job.file, exported):
        job = job.model_copy(update={"suite": str(_twin(job.file, checkout, exported))})
    lacks_capture = job.capture not in (None, *BUILTIN_CAPTURES) and not Path(job.capture or "").exists()
    shared = {"target": f"{head.target} at {sides.ref}", "settings": head.settings}
    return job.model_copy(update=shared | ({"capture": head.capture} if lacks_capture else {}))


def _has_code_of(builtin: Job, tree: Path) -> bool:
    """Whether `tree` has our kernels or, for a model, its file, a patch, mlx-lm or MLX."""
    if builtin.suite != "model":
        return (tree / "qsabench" / "kernels").is_dir()
    given = [builtin.params.get(key, []) for key in ("model", "patch")]
    names = [str(each).partition(":")[0] for value in given for each in wanted_values(value, None)]
    return any(Path(name).exists() for name in names) or any(
        (tree / name).is_dir() for name in ("mlx_lm", "mlx", "qsabench")
    )


def base_error(error: InputError, name: str, exported: Path | None) -> InputError:
    """`error` as the base's, without the scratch folder, which is gone by the time that it is read."""
    message = f"At the base, {name}: {error}"
    if exported:
        message = message.replace(f"{exported}/", "")
        if re.search("ImportError|ModuleNotFoundError|FileNotFoundError", message):
            message += f"\n{_ONLY_TRACKED}"
    return InputError(message)


def _anchored(job: Job) -> Job:
    """`job` with absolute paths, for a worker in another folder."""
    paths = {"suite": job.file, "capture": None if job.capture in BUILTIN_CAPTURES else job.capture}
    return job.model_copy(update={key: str(Path(path).resolve()) for key, path in paths.items() if path})


def _twin(path: Path, checkout: Path, exported: Path) -> Path:
    inner = within(path, checkout)
    return path if inner is None else exported / inner


def _interpreter(python: str | None) -> str | None:
    if python is None:
        return None
    found = shutil.which(python)
    if found is None:
        raise InputError(f"--base-python {python}: no such program. Give an environment's bin/python.")
    # Not resolved: a virtual environment's Python is a link, and is told by where the link lies.
    return str(Path(found).absolute())


def _set_up(command: str, side: str, launch: Launch) -> None:
    python = launch.python or sys.executable
    environment = {**os.environ, **launch.environment, "QSABENCH_SIDE": side, "QSABENCH_PYTHON": python}
    process = subprocess.Popen(
        command,
        shell=True,
        cwd=launch.folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        # In a log, the output has to be escaped like the rest of the user's text.
        stdout=2 if os.isatty(2) else subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    relay = threading.Thread(target=_relay, args=(process.stdout, launch), daemon=True)
    relay.start()
    cleanup = CleanupShell.of_process_group(process.pid)
    try:
        code = process.wait()
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        cleanup.dismiss()
        process.wait()
        # A compiler's daemon may keep the pipe open.
        relay.join(_LAST_OUTPUT_S)
    if code:
        advice = f"\n{_ONLY_TRACKED}" if launch.folder else ""
        raise InputError(f"--setup failed for the {side} with exit code {code}. Its output is above.{advice}")


def _relay(output: IO[str] | None, launch: Launch) -> None:
    if output:
        with output:
            for line in output:
                launch.show_output(line.rstrip())


def _described(name: str, environment: Mapping[str, str], *more: str) -> str:
    """A side's name in reports. It names the variables that are set, whose values may be secrets."""
    extras = " and ".join(filter(None, [*more, *(f"{key} set" for key in environment)]))
    return f"{name or 'this code'}{f' with {extras}' if extras else ''}"
