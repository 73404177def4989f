"""`qsabench tune`."""

from pathlib import Path
from typing import Annotated

import typer

from qsabench.base.errors import InputError
from qsabench.cli import options as o


@o.job_flags(
    *o.SELECTING,
    *o.MEASURING,
    without=("kernels",),
    budget="A shape's race, and then its winner's trial. [default: 3]",
)
def tune(
    target: o.Target,
    table: Annotated[Path | None, o.option("FILE", "The table to write. Its other entries are kept.")] = None,
    audit: Annotated[
        Path | None, o.option("TABLE", "Measure this table's configs against the picks.")
    ] = None,
    platform: Annotated[
        str | None, o.option("NAME", "The table's platform. [default: this device's]")
    ] = None,
    total_budget: Annotated[float | None, o.option("SECONDS", "The time for all shapes together.")] = None,
    *,
    given: o.Given,
    out: Annotated[Path | None, o.option("FILE", "The evidence. [default: beside the table]")] = None,
    resume: o.Resume = False,
    shard: o.Shard = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Find the best configuration for each shape.

    It exits 1 if no configuration works for a shape, or if an audited entry loses.
    """
    from qsabench.cli.command_line import recorded_command
    from qsabench.cli.output import ShownProgress, show
    from qsabench.jobs.flags import make_job
    from qsabench.jobs.journal import Journal
    from qsabench.jobs.tune.goal import Goal
    from qsabench.jobs.tune.tune import Tuner, as_tuning
    from qsabench.result.tuning import has_findings
    from qsabench.tables.read import read_table

    if table is None and audit is None:
        raise InputError("Name the table to write with --table FILE, or one to measure with --audit TABLE.")
    if platform is not None and (not platform.strip() or "/" in platform):
        raise InputError("--platform needs a name, such as nvidia_h100.")
    o.check_amount("--total-budget", total_budget)
    flags = o.make_flags(given)
    if audit:
        read_table(audit)
    progress, goal = ShownProgress(), Goal(table, audit, platform, total_budget)
    job, part = as_tuning(make_job(target, flags)), o.parse_shard(shard)
    journal = Journal(job, out or goal.evidence_path(part), part, resume, recorded_command(job), progress)
    tuner = Tuner(journal, goal)
    try:
        with progress:
            result = tuner.run()
    except BaseException:
        if saved := journal.saved:
            progress.say(f"Stopped with {saved} shapes in {journal.path}. Add --resume to tune the rest.")
        raise
    show(result, output, progress.warned)
    if tuner.written:
        progress.say(f"Wrote {tuner.written:,} {'entry' if tuner.written == 1 else 'entries'} to {table}")
    progress.say(f"Saved {journal.path}")
    if has_findings(result):
        raise typer.Exit(o.Exit.FINDING)
    if not result.complete:
        unfinished = "--total-budget ran out before the last shape. Add --resume to tune the rest."
        # Part of a table is of use, but part of an audit must not pass.
        if audit or not tuner.written:
            raise InputError(unfinished)
        progress.warn(unfinished)
    elif result.trials and all(trial.status == "skipped" for trial in result.trials):
        raise InputError("Every shape was skipped, so nothing was measured.")
