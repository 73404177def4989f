"""`qsabench gate`."""

from typing import Annotated

import typer

from qsabench.base.errors import InputError
from qsabench.cli import options as o
from qsabench.cli.compare import conclude


@o.job_flags(
    *o.SELECTING,
    *o.MEASURING,
    without=("repeats", "one_core", "kernels"),
    blocks="Blocks in each pair. [default: 8, or more if they are quick]",
    budget="The most sampling of an arm in one pair. [default: 3]",
    threshold=o.THRESHOLD_HELP.format(3),
)
def gate(
    target: o.Target,
    base: Annotated[str | None, o.option("REF", "The git revision to hold the working tree against.")] = None,
    base_with: Annotated[
        list[str] | None, o.option("REQUIREMENT", "Run the base with this package, such as mlx==0.32.4.")
    ] = None,
    base_python: Annotated[
        str | None, o.option("PATH", "Run the base with this Python, and the qsabench it has.")
    ] = None,
    base_env: Annotated[list[str] | None, o.option("K=V", "A variable for the base.")] = None,
    head_env: Annotated[list[str] | None, o.option("K=V", "A variable for the head.")] = None,
    setup: Annotated[str | None, o.option("COMMAND", "A shell command that builds each side.")] = None,
    share: Annotated[list[str] | None, o.option("PATH", "Data outside git that both sides read.")] = None,
    strict: o.Strict = False,
    allow_missing: o.AllowMissing = False,
    allow_base_failure: o.AllowBaseFailure = False,
    allow_changed: o.AllowChanged = False,
    pairs: Annotated[
        int, typer.Option(metavar="N", min=8, max=1000, help="The most pairs of processes.")
    ] = 16,
    *,
    given: o.Given,
    out: o.SaveJson = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Time and check a base revision against the working tree, live."""
    from qsabench.cli.output import ShownProgress
    from qsabench.jobs.flags import make_job
    from qsabench.jobs.gate.gate import DEFAULT_THRESHOLD, GateRules, run_gate
    from qsabench.jobs.gate.sides import Sides, make_pair
    from qsabench.result.kinds import COMPARISON
    from qsabench.worker.cleanup import scratch_folder

    # A scenario's threshold is for `run`. Two processes differ more than two functions in one.
    flags = o.make_flags({"threshold": DEFAULT_THRESHOLD} | given)
    variables = o.assignments("--base-env", base_env), o.assignments("--head-env", head_env)
    if not all(name.isidentifier() for side in variables for name in side):
        raise InputError("--base-env and --head-env take a variable's name and its value, as in NAME=VALUE.")
    job = make_job(target, flags)
    file = o.destination(out, COMPARISON, [*job.inputs, *(share or ()), *(base_with or ())])
    rules = GateRules(
        pairs,
        strict=strict,
        allow_missing=allow_missing,
        allow_base_failure=allow_base_failure,
        allow_changed=allow_changed,
    )
    progress = ShownProgress()
    with scratch_folder() as scratch:
        sides = Sides(base, base_python, *variables, setup, base_with or (), share or ())
        pair = make_pair(target, flags, sides, scratch, progress)
        with progress:
            comparison = run_gate(pair, rules, scratch, progress)
    conclude(comparison, file, output, job)
