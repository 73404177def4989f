"""`qsabench model`, and the arguments that it shares with `profile`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qsabench.base.errors import InputError
from qsabench.cli import lossy as q
from qsabench.cli import options as o
from qsabench.cli.run import Out, run_and_show

if TYPE_CHECKING:
    from qsabench.worker.job import Job

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A Hugging Face name, a local folder, or FILE.py:FUNCTION, where the function returns a "
        "module and its inputs. Give it arguments as in 'net.py:build(depth=2)'.",
    ),
]
Prefill = Annotated[
    list[str] | None, o.option("N[,N...]", "The prompt's length. Repeatable. [default: 512, or 16 on a CPU]")
]
Decode = Annotated[int | None, o.option("N", "New tokens after it, or 0. [default: 64, or 4 on a CPU]")]
Batch = Annotated[int | None, o.option("N", "Prompts at once, as in mlx-lm's batch generation. [default: 1]")]
Trust = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let a model's folder run its own Python, as you.")
]
Revision = Annotated[str | None, o.option("NAME", "MODEL's branch, tag or commit on Hugging Face.")]


@o.job_flags(
    "variant",
    "filter",
    *o.MEASURING,
    budget="A trial's sampling time. [default: 20, or 3 with --loop]",
    warmup="Warm-up runs a side. [default: 0]",
    clock="queued includes the host's work, as tokens a second do. [default: queued]",
    timeout="A trial's hard limit. [default: 3600]",
)
def model(
    source: Model,
    *,
    patch: Annotated[
        list[str] | None,
        o.option("FILE.py", "A file that defines patch(model), or accelerate or int8. Repeatable."),
    ] = None,
    against: Annotated[
        list[str] | None, o.option("MODEL", "Another checkpoint, or a port's original. Repeatable.")
    ] = None,
    prefill: Prefill = None,
    decode: Decode = None,
    batch: Batch = None,
    tolerance: Annotated[
        list[str] | None,
        o.option("KEY=VALUE", "A limit, such as kl=0.01 or top1=0.98. [default: what rounding explains]"),
    ] = None,
    sweep: q.Sweep = None,
    lossy: q.Lossy = False,
    loop: q.LoopFlag = None,
    seeds: q.Seeds = None,
    by_module: q.ByModule = False,
    emit: q.Emit = None,
    text: q.TextFile = None,
    trust_remote_code: Trust = False,
    revision: Revision = None,
    given: o.Given,
    out: Out = None,
    resume: o.Resume = False,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Check and time patches on a whole model, in tokens a second."""
    from qsabench.case.tolerance import make_tolerance
    from qsabench.jobs.flags import parse_value

    access = {"trust_remote_code": trust_remote_code or None, "revision": revision}
    has = {"has_patch": bool(patch), "has_other": bool(against), "has_tolerance": bool(tolerance)}
    quality = q.quality_params(loop, lossy, seeds, by_module, emit, **has)
    more = {"sweep": q.swept_values(sweep), "loop": loop, "quality": quality, "text": text}
    if loop is not None:
        given = q.for_a_loop(given)
    job = model_job(
        source, prefill, decode, given, patch=patch, against=against, batch=batch, **access, **more
    )
    if limits := {key: parse_value(value) for key, value in o.assignments("--tolerance", tolerance).items()}:
        make_tolerance(limits, "--tolerance")
        job = job.model_copy(update={"tolerance": limits})
    if quality:
        q.run_lossy_and_show(job, emit, out, resume, output)
    else:
        run_and_show(job, out, None, resume, output)


def model_job(
    source: str, prefill: list[str] | None, decode: int | None, given: o.Given, **more: Any
) -> "Job":
    from qsabench.jobs.flags import make_job

    try:
        lengths = [int(part) for text in prefill or [] for part in text.replace(",", " ").split()]
    except ValueError:
        raise InputError(
            f"--prefill {' '.join(prefill or [])}: give whole numbers, such as 128,512."
        ) from None
    params = {"model": source, **more, "prefill": lengths or None, "decode": decode}
    flags = replace(o.make_flags(given), params={key: x for key, x in params.items() if x is not None})
    return make_job("model", flags)
