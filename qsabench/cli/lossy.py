"""The flags of `qsabench model` that weigh speed against quality."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qsabench.base.destination import SOURCE
from qsabench.base.errors import InputError
from qsabench.cli import options as o
from qsabench.cli.run import run_and_show

if TYPE_CHECKING:
    from qsabench.jobs.journal import Journal
    from qsabench.result.schema import Result
    from qsabench.worker.job import Job

LoopFlag = Annotated[
    str | None,
    o.option(
        "FILE.py:FUNCTION", "A generator, sample(model, *inputs), that yields the latents of each step."
    ),
]
Lossy = Annotated[
    bool, typer.Option("--lossy", help="Measure a patch's error and time it. Only a --tolerance fails it.")
]
Seeds = Annotated[int | None, o.option("N", "Draws of the inputs and the sampler's noise. [default: 3]")]
Sweep = Annotated[
    list[str] | None, o.option("NAME=A,B", "A keyword for `patch`, with a trial for each value. Repeatable.")
]
ByModule = Annotated[bool, typer.Option("--by-module", help="Rank the patched modules by their own error.")]
Emit = Annotated[
    Path | None, o.option("FILE.py", "Write a patch that spares just enough modules to meet the --tolerance.")
]
TextFile = Annotated[str | None, o.option("FILE", "What a language model reads. [default: a built-in story]")]


def swept_values(texts: list[str] | None) -> dict[str, list[Any]] | None:
    """Each value is read as TOML, or else as text. Values that hold commas must all be TOML."""
    from qsabench.jobs.flags import parse_value

    sweep: dict[str, list[Any]] = {}
    for text in texts or []:
        name, _, written = (part.strip() for part in text.partition("="))
        values = parse_value(f"[{written}]")
        if not isinstance(values, list):
            parts = filter(None, map(str.strip, written.split(",")))
            values = [parse_value(part.lower() if part in ("True", "False") else part) for part in parts]
        if not name.isidentifier() or not values:
            raise InputError(f"--sweep {text}: write it as NAME=A,B, such as bits=4,8.")
        sweep[name] = list({repr(value): value for value in [*sweep.get(name, []), *values]}.values())
    return sweep or None


def quality_params(
    loop: str | None,
    lossy: bool,
    seeds: int | None,
    by_module: bool,
    emit: Path | None,
    *,
    has_patch: bool,
    has_other: bool,
    has_tolerance: bool,
) -> dict[str, Any] | None:
    """The job's parameter `quality`, if these flags ask for any."""
    from qsabench.jobs.lossy.plan import DEFAULT_SEEDS, MOST_SEEDS, QualityPlan

    if loop is None and seeds is None and not (lossy or by_module or emit):
        return None
    if seeds is not None and not 1 <= seeds <= MOST_SEEDS:
        raise InputError(f"--seeds should be from 1 to {MOST_SEEDS:,}, but is {seeds}.")
    if emit and not has_tolerance:
        raise InputError("--emit needs a limit to meet, such as --tolerance relative_rmse=0.02.")
    if loop is None and not (lossy or has_tolerance):
        raise InputError(f"{'--by-module' if by_module else '--seeds'} needs --lossy or --loop.")
    if has_other:
        raise InputError("--lossy and --loop judge patches. Give --against in a command of its own.")
    if (by_module or emit) and not has_patch:
        raise InputError("--by-module and --emit rank the modules that a patch changes, so add --patch.")
    return asdict(QualityPlan(lossy, seeds or DEFAULT_SEEDS, by_module or bool(emit), spare=bool(emit)))


def for_a_loop(given: o.Given) -> o.Given:
    """A loop is timed whole, by the wall clock. Only a short one gets more runs than its seeds need."""
    for name in ("warmup", "repeats", "cache", "sustain", "one_core", "kernels", "clock"):
        if given.get(name) and (name, given[name]) not in (("clock", "wall"), ("cache", "warm")):
            raise InputError(
                f"--loop times whole loops by the wall clock, so leave out --{name.replace('_', '-')}."
            )
    return {"budget": 3.0, "clock": "wall"} | given


def run_lossy_and_show(
    job: "Job", emit: Path | None, out: Path | None, resume: bool, output: o.Format
) -> None:
    from qsabench.cli.output import ShownProgress
    from qsabench.jobs.lossy.emit import best_choice, patch_text
    from qsabench.jobs.lossy.job import run_lossy
    from qsabench.result.ids import bracketed

    if emit and out and emit.resolve() == out.resolve():
        raise InputError("--emit and --out name the same file. Choose another for one of them.")
    file, remarks = o.destination(emit, SOURCE, job.inputs, "--emit"), []

    def work(journal: "Journal") -> "Result":
        result = run_lossy(journal)
        if file and (choice := best_choice(result)):
            file.write(patch_text(choice, job.params["patch"], job.tolerance or {}, file.path).encode())
            spared = f"{len(choice.spared) or 'none'} of its {choice.patched} modules"
            remarks.append(
                f"Wrote {emit}: {choice.variant}{bracketed(choice.keywords)} with {spared} left stock, "
                "which meets the tolerance."
            )
            if not choice.is_lossy:
                remarks.append("Nothing lossy is left in it: no other module changes the result at all.")
            if len(choice.spared) < choice.patched:
                remarks.append(f"To time it, run this again with --patch {emit} and without --emit.")
        elif file:
            remarks.append(f"{emit} is not written: no choice of modules to spare meets the tolerance.")
        return result

    try:
        run_and_show(job, out, None, resume, output, work)
    finally:
        for remark in remarks:
            ShownProgress().say(remark)
