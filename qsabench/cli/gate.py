"""`qsabench gate`."""

from typing import Annotated

import typer

from qsabench.cli import options as o
from qsabench.cli.compare import conclude


def gate(
    target: o.Target,
    base: Annotated[
        str | None, typer.Option(metavar="REF", help="The git revision to hold the working tree against.")
    ] = None,
    base_python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Run the base with this Python, and the qsabench it has."),
    ] = None,
    base_env: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A variable for the base.")
    ] = None,
    head_env: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A variable for the head.")
    ] = None,
    setup: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command that builds each side.")
    ] = None,
    threshold: Annotated[float | None, o.threshold_option(3)] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Also fail on an inconclusive trial.")] = False,
    allow_missing: o.AllowMissing = False,
    pairs: Annotated[
        int, typer.Option(metavar="N", min=8, max=1000, help="The most pairs of processes.")
    ] = 16,
    capture: o.Capture = None,
    variant: o.Variants = None,
    filters: o.Filters = None,
    sets: o.Sets = None,
    maps: o.Maps = None,
    blocks: Annotated[int | None, typer.Option(metavar="N", help="Blocks in each pair. [default: 8]")] = None,
    order: o.Order = None,
    warmup: o.Warmup = None,
    budget: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The most sampling of an arm in one pair. [default: 3]"),
    ] = None,
    clock: o.Clock = None,
    cache: o.Cache = None,
    sustain: o.Sustain = None,
    timeout: o.Timeout = None,
    seed: o.Seed = None,
    out: o.SaveJson = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Time and check a base revision against the working tree, live."""
    from qsabench.base.files import check_writable
    from qsabench.cli.output import check_format
    from qsabench.cli.progress import ShownProgress
    from qsabench.jobs.gate.export import scratch_folder
    from qsabench.jobs.gate.gate import DEFAULT_THRESHOLD, GateRules, run_gate
    from qsabench.jobs.gate.sides import Sides, make_pair

    # A scenario's threshold is for `run`. Two processes differ more than two functions in one.
    flags = o.make_flags(
        capture, variant, filters, sets, maps,
        blocks=blocks, order=order, warmup=warmup, budget=budget, clock=clock, cache=cache, sustain=sustain,
        timeout=timeout, seed=seed, threshold=DEFAULT_THRESHOLD if threshold is None else threshold,
    )  # fmt: skip
    variables = o.assignments("--base-env", base_env), o.assignments("--head-env", head_env)
    check_format(output)
    if out:
        check_writable(out)
    progress = ShownProgress()
    with scratch_folder() as scratch:
        pair = make_pair(target, flags, Sides(base, base_python, *variables, setup), scratch, progress)
        with progress:
            comparison = run_gate(pair, GateRules(strict, allow_missing, pairs), scratch, progress)
    conclude(comparison, out, output)
