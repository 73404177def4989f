"""`qsabench compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qsabench.base.collector import collector_paused
from qsabench.base.errors import InputError
from qsabench.cli import options as o

if TYPE_CHECKING:
    from qsabench.base.destination import Destination
    from qsabench.result.comparison import Comparison
    from qsabench.worker.job import Job


def compare(
    base: Annotated[Path, typer.Argument(metavar="BASE", help="A result, or a folder of repeated runs.")],
    head: Annotated[Path, typer.Argument(metavar="HEAD", help="The same, after the change.")],
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit 1 if the head is worse, fails or lacks trials.")
    ] = False,
    threshold: Annotated[float | None, o.option("PERCENT", o.THRESHOLD_HELP.format(10))] = None,
    absolute: Annotated[
        float | None, o.option("PERCENT", "Also gate on the rise of absolute times, on one device.")
    ] = None,
    strict: o.Strict = False,
    allow_missing: o.AllowMissing = False,
    allow_base_failure: o.AllowBaseFailure = False,
    allow_changed: o.AllowChanged = False,
    out: o.SaveJson = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Set two saved results side by side."""
    from qsabench.result import compare as unpaired
    from qsabench.result.kinds import COMPARISON
    from qsabench.result.runs import read_runs

    o.check_amount("--threshold", threshold)
    o.check_amount("--absolute", absolute)
    if out and out.resolve().parent in (base.resolve(), head.resolve()):
        raise InputError(f"--out {out} would join the results being compared. Choose another.")
    file = o.destination(out, COMPARISON, [base, head])
    rules = unpaired.Rules(
        gate,
        unpaired.DEFAULT_THRESHOLD if threshold is None else threshold,
        absolute,
        strict=strict,
        allow_missing=allow_missing,
        allow_base_failure=allow_base_failure,
        allow_changed=allow_changed,
    )
    # The collector would walk millions of samples again and again, and they hold no cycles.
    with collector_paused():
        conclude(unpaired.compare(read_runs(base), read_runs(head), rules), file, output)


def conclude(
    comparison: "Comparison", file: "Destination | None", output: o.Format, job: "Job | None" = None
) -> None:
    """Save and show a comparison, and exit as it says."""
    from qsabench.cli.command_line import recorded_command
    from qsabench.cli.output import show
    from qsabench.result.write import to_bytes

    comparison = comparison.model_copy(update={"command": recorded_command(job)})
    if file:
        file.write(to_bytes(comparison))
    show(comparison, output)
    if comparison.problem:
        raise InputError(comparison.problem)
    if comparison.gated and not comparison.passed:
        raise typer.Exit(o.Exit.FINDING)
