"""`qsabench doctor`."""

import sys

import typer

from qsabench.cli import options as o


@o.job_flags("timeout", timeout="The limit for each check. [default: 60]")
def doctor(*, given: o.Given, output: o.PlainOutput = o.PlainFormat.TABLE) -> None:
    """Check this machine's back end, clocks and kernels, for a bug report."""
    from rich.text import Text

    from qsabench.cli.output import ShownProgress, print_text, warn, width_of
    from qsabench.jobs.doctor import examine
    from qsabench.report.of_checkup import lines_of_checkup

    with ShownProgress() as progress:
        found = examine(o.make_flags(given).measure, progress)
    if output is o.PlainFormat.JSON:
        sys.stdout.write(found.model_dump_json(indent=1) + "\n")
    else:
        print_text(Text("\n".join(lines_of_checkup(found, width_of(sys.stdout)))), sys.stdout)
    for warning in found.warnings:
        warn(warning.message)
    if found.failures:
        raise typer.Exit(o.Exit.FINDING)
