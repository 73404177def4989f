"""Whether `--out` may replace what is there."""

from contextlib import suppress
from pathlib import Path

from qsabench.base.errors import InputError
from qsabench.base.files import check_writable
from qsabench.tables.read import read_table
from qsabench.worker.job import Job

_SOURCES_AND_DATA = (".py", ".toml", ".cu", ".cuh", ".metal", ".safetensors", ".npz", ".npy")


def check_out(out: Path, job: Job) -> None:
    """Refuse a file that a slip of the hand is more likely to name than a wish to lose it."""
    check_writable(out)
    if not out.exists():
        return
    inputs = [Path(name) for name in (job.target, job.suite, job.capture) if name]
    if any(path.is_file() and out.samefile(path) for path in inputs):
        raise InputError(f"{out} is an input of this command, and would be lost. Choose another --out.")
    if out.suffix.lower() in _SOURCES_AND_DATA:
        raise InputError(f"{out} is no result, and would be lost. Choose another --out.")
    if _is_table(out):
        raise InputError(f"{out} is a config table, and would be lost. Choose another --out.")


def _is_table(path: Path) -> bool:
    with suppress(InputError):
        return any(section.axes for section in read_table(path).platforms.values())
    return False
