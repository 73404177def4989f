"""`qsabench golden`."""

from pathlib import Path
from typing import Annotated

import typer

from qsabench.base.errors import InputError
from qsabench.cli import options as o

app = typer.Typer(
    help="Record and check hashes of outputs: a gate on exact bits.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
@o.job_flags(*o.SELECTING, "seed", "timeout")
def record(
    target: o.Target,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The records, as JSON Lines.")],
    given: o.Given,
) -> None:
    """Write a record of each trial's output hashes."""
    from qsabench.cli.output import ShownProgress, show
    from qsabench.jobs.golden import record as recording
    from qsabench.report.of_golden import report_of_recording

    flags = o.make_flags(given)
    with ShownProgress() as progress:
        done = recording.record(target, flags, given.get("set", []), out, progress)
    show(report_of_recording(done.written, done.left_out, done.device, out), o.Format.TABLE)
    if any(trial.failed for trial in done.left_out):
        raise typer.Exit(o.Exit.FINDING)
    if not done.written:
        raise InputError(f"Every trial of {target} was skipped, so there is nothing to record.")


@app.command()
@o.job_flags(
    "capture",
    "set",
    "timeout",
    capture="Use this in place of the recorded capture.",
    set="A setting whose value was not recorded. Repeatable.",
)
def check(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Records from `golden record`, or QSA reference records.")
    ],
    target: Annotated[
        str | None, o.option("TARGET", "Check this in place of the recorded one.", "--target")
    ] = None,
    *,
    given: o.Given,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Compute each record's outputs again, and compare.

    This runs the benchmark file that the records name.
    """
    from qsabench.cli.output import ShownProgress, show
    from qsabench.jobs.golden import check as checking
    from qsabench.report.of_golden import report_of_check

    overrides = o.make_flags(given)
    with ShownProgress() as progress:
        checked = checking.check(file, progress, target, overrides)
    show(report_of_check(checked, file), output)
    if not checked.passed:
        raise typer.Exit(o.Exit.FINDING)
