"""`qsabench run`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qsabench.cli import options as o

if TYPE_CHECKING:
    from qsabench.jobs.journal import Journal
    from qsabench.result.schema import Result
    from qsabench.worker.job import Job

Out = Annotated[Path | None, o.option("FILE", "The result. [default: a new file under ./results/]")]


@o.job_flags(*o.SELECTING, *o.MEASURING)
def run(
    target: o.Target,
    given: o.Given,
    out: Out = None,
    resume: o.Resume = False,
    shard: o.Shard = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Check and time candidates against their control."""
    from qsabench.jobs.flags import make_job

    run_and_show(make_job(target, o.make_flags(given)), out, shard, resume, output)


def run_and_show(
    job: "Job",
    out: Path | None,
    shard: str | None,
    resume: bool,
    output: o.Format,
    work: "Callable[[Journal], Result] | None" = None,
) -> None:
    """`work` does the job in the place of `run`."""
    from qsabench.cli.command_line import recorded_command
    from qsabench.cli.output import ShownProgress, show
    from qsabench.jobs.journal import Journal
    from qsabench.jobs.lossy.emit import is_mended
    from qsabench.jobs.run import run as run_job

    progress = ShownProgress()
    journal = Journal(job, out, o.parse_shard(shard), resume, recorded_command(job), progress)
    try:
        with progress:
            result = (work or run_job)(journal)
    except BaseException:
        if journal.saved:
            progress.say(
                f"Stopped with {journal.saved} finished in {journal.path}. Add --resume to measure the rest."
            )
        raise
    show(result, output, progress.warned)
    progress.say(f"Saved {journal.path}")
    if result.failed and not is_mended(result):
        raise typer.Exit(o.Exit.FINDING)
