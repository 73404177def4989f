"""`qsabench profile`."""

import re
import shlex
from pathlib import Path
from typing import Annotated

import typer

from qsabench.base.destination import SOURCE
from qsabench.base.errors import InputError
from qsabench.cli import options as o
from qsabench.cli.model import Batch, Decode, Model, Prefill, Revision, Trust, model_job


@o.job_flags(
    "budget",
    "timeout",
    budget="Sampling time for each phase. [default: 5]",
    timeout="A phase's hard limit. [default: 3600]",
)
def profile(
    source: Model,
    *,
    prefill: Prefill = None,
    decode: Decode = None,
    batch: Batch = None,
    top: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Show only the N costliest rows of each phase.")
    ] = None,
    patch: Annotated[str | None, o.option("FILE.py", "Profile the model after this patch.")] = None,
    emit: Annotated[
        str | None,
        o.option(
            "PATH",
            "Write a benchmark of one module. PATH is the module, such as 'layers.*.mlp', or a .py file to "
            "write it to.",
        ),
    ] = None,
    module: Annotated[
        str | None, o.option("PATH", "The module for --emit FILE.py. [default: the one at the top]")
    ] = None,
    trust_remote_code: Trust = False,
    revision: Revision = None,
    given: o.Given,
    out: o.SaveJson = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Show where a model's time goes, by module."""
    from qsabench.cli.command_line import recorded_command
    from qsabench.cli.output import ShownProgress, show
    from qsabench.jobs.profile import profile as profile_job
    from qsabench.result.kinds import PROFILE
    from qsabench.result.write import to_bytes

    more = {
        "patch": [patch] if patch else None,
        "trust_remote_code": trust_remote_code or None,
        "revision": revision,
        "batch": batch,
    }
    job = model_job(source, prefill, decode, {"budget": 5.0} | given, **more)
    file, module = _emitted(emit, module)
    if file and patch:
        raise InputError("--emit writes a benchmark of the stock model, so leave out --patch.")
    if file and out and file.resolve() == out.resolve():
        raise InputError("--emit and --out name the same file. Choose another for one of them.")
    emitted = o.destination(file, SOURCE, job.inputs, "--emit FILE.py, with --module")
    saved = o.destination(out, PROFILE, job.inputs)
    with ShownProgress() as progress:
        found, benchmark = profile_job(job, progress, file, module)
    found = found.model_copy(update={"top": top, "command": recorded_command(job)})
    show(found, output)
    if saved:
        saved.write(to_bytes(found))
        progress.say(f"Saved {out}")
    if emitted and benchmark:
        emitted.write(benchmark[1].encode())
        progress.say(f"Wrote a benchmark of {benchmark[0]} to {file}. Edit its `candidate`, and then:")
        alone, whole = ["run", str(file)], ["model", source, "--patch", str(file)]
        if trust_remote_code:
            alone += ["--set", "trust_remote_code=true"]
            whole += ["--trust-remote-code"]
        if revision:
            whole += ["--revision", revision]
        for command in (alone, whole):
            progress.say(f"  qsabench {shlex.join(command)}")


def _emitted(emit: str | None, module: str | None) -> tuple[Path | None, str | None]:
    """The file to write, and the module if one was named."""
    if emit and emit.lower().endswith(".py"):
        file = Path(emit)
    elif module:
        raise InputError("--module needs --emit FILE.py.")
    elif emit:
        name = ["module", *re.findall(r"[^\W\d]\w*", emit)][-1]
        file, module = Path(f"bench_{name}.py"), emit
    else:
        return None, None
    return file, module
