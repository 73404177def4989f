"""`qsabench check`."""

from qsabench.cli import options as o
from qsabench.cli.run import Out, run_and_show

_BUDGET_S = 10.0


@o.job_flags(
    *o.SELECTING,
    "budget",
    "timeout",
    "seed",
    budget=f"How long to search a trial's other sizes. [default: {_BUDGET_S:g}]",
    timeout="The hard limit for checking one size. [default: 300]",
    seed="Seeds the inputs and the search. [default: 0]",
)
def check(
    target: o.Target,
    given: o.Given,
    out: Out = None,
    resume: o.Resume = False,
    shard: o.Shard = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Search for inputs and sizes on which a candidate is wrong.

    It times nothing, and exits 1 if it finds one.
    """
    from qsabench.jobs.check.check import check as check_job
    from qsabench.jobs.flags import make_job
    from qsabench.result.settings import Settings

    job = make_job(target, o.make_flags({"budget": _BUDGET_S} | given))
    # A scenario's other settings are about timing.
    settings = Settings(**job.settings.model_dump(include={"budget", "timeout", "seed"}))
    run_and_show(job.model_copy(update={"settings": settings}), out, shard, resume, output, check_job)
