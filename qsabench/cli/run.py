"""`qsabench run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from qsabench.cli import options as o


def run(
    target: o.Target,
    capture: o.Capture = None,
    variant: o.Variants = None,
    filters: o.Filters = None,
    sets: o.Sets = None,
    maps: o.Maps = None,
    blocks: o.Blocks = None,
    order: o.Order = None,
    warmup: o.Warmup = None,
    repeats: o.Repeats = None,
    budget: o.Budget = None,
    threshold: Annotated[float | None, o.threshold_option(1)] = None,
    clock: o.Clock = None,
    cache: o.Cache = None,
    sustain: o.Sustain = None,
    one_core: o.OneCore = None,
    timeout: o.Timeout = None,
    seed: o.Seed = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The result. [default: a new file under ./results/]")
    ] = None,
    resume: o.Resume = False,
    shard: o.Shard = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Check and time candidates against their control."""
    from qsabench.cli.output import check_format, show
    from qsabench.cli.progress import ShownProgress
    from qsabench.jobs.flags import make_job
    from qsabench.jobs.journal import Journal
    from qsabench.jobs.run import run as run_job

    flags = o.make_flags(
        capture, variant, filters, sets, maps,
        blocks=blocks, order=order, warmup=warmup, repeats=repeats, budget=budget, threshold=threshold,
        clock=clock, cache=cache, sustain=sustain, one_core=one_core, timeout=timeout, seed=seed,
    )  # fmt: skip
    check_format(output)
    progress = ShownProgress()
    journal = Journal(make_job(target, flags), out, o.parse_shard(shard), resume, sys.argv[1:], progress)
    try:
        with progress:
            result = run_job(journal)
    except BaseException:
        if journal.saved:
            progress.say(
                f"Stopped with {journal.saved} finished in {journal.path}. Add --resume to measure the rest."
            )
        raise
    show(result, output, progress.warned)
    progress.say(f"Saved {journal.path}")
    if result.failed:
        raise typer.Exit(o.Exit.FINDING)
