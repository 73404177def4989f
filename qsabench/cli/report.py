"""`qsabench report`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qsabench.cli import options as o


def report(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="What run, model, profile, merge, compare or gate saved. Or several results, or a folder.",
            readable=False,
        ),
    ],
    output: o.Output = o.Format.TABLE,
) -> None:
    """Render a saved result, or each trial's history over several.

    As the run did, it exits 1 if a trial failed. For a history, that is at the latest commit.
    """
    from qsabench.cli.output import show
    from qsabench.jobs.lossy.emit import is_mended
    from qsabench.result.comparison import Comparison
    from qsabench.result.read import read_saved
    from qsabench.result.schema import Result
    from qsabench.result.tuning import has_findings

    if len(files) > 1 or os.path.isdir(files[0]):  # noqa: PTH112 - unlike Path's, it never raises
        _show_history(files, output)
        return
    saved = read_saved(files[0])
    show(saved, output)
    failed_gate = isinstance(saved, Comparison) and saved.gated and not saved.passed
    if failed_gate or (isinstance(saved, Result) and has_findings(saved) and not is_mended(saved)):
        raise typer.Exit(o.Exit.FINDING)


def _show_history(paths: list[Path], output: o.Format) -> None:
    from qsabench.cli.output import ShownProgress, show
    from qsabench.jobs.history import read_history
    from qsabench.report.of_history import report_of_history

    history = read_history(paths, ShownProgress())
    show(report_of_history(history), output)
    if any(history.fails_now(track) for machine in history.machines for track in machine.tracks):
        raise typer.Exit(o.Exit.FINDING)
