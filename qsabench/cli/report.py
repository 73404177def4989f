"""`qsabench report`."""

from pathlib import Path
from typing import Annotated

import typer

from qsabench.cli import options as o


def report(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="What run, model, profile, merge, compare or gate saved.", readable=False
        ),
    ],
    output: o.Output = o.Format.TABLE,
) -> None:
    """Render a saved result.

    As the run did, it exits 1 if a trial failed.
    """
    from qsabench.cli.output import show
    from qsabench.result.comparison import Comparison
    from qsabench.result.read import read_saved
    from qsabench.result.schema import Result
    from qsabench.result.tuning import has_findings

    saved = read_saved(file)
    show(saved, output)
    failed_gate = isinstance(saved, Comparison) and saved.gated and not saved.passed
    if failed_gate or (isinstance(saved, Result) and has_findings(saved)):
        raise typer.Exit(o.Exit.FINDING)
