"""`qsabench profile`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

from qsabench.base.errors import InputError
from qsabench.cli import options as o
from qsabench.cli.model import Decode, Model, Prefill, model_job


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
    given: o.Given,
    out: o.SaveJson = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Show where a model's time goes, by module."""
    from qsabench.base.files import check_writable, replacing
    from qsabench.base.privacy import public_command
    from qsabench.cli.output import ShownProgress, show
    from qsabench.jobs.destination import check_out
    from qsabench.jobs.profile import profile as profile_job
    from qsabench.result.write import write_result

    job = model_job(source, prefill, decode, {"budget": 5.0} | given, patch=[patch] if patch else None)
    file, module = _emitted(emit, module)
    if file and patch:
        raise InputError("--emit writes a benchmark of the stock model, so leave out --patch.")
    if file:
        check_writable(file)
    if out:
        check_out(out, job)
    with ShownProgress() as progress:
        found, benchmark = profile_job(job, progress, file, module)
    found = found.model_copy(update={"command": public_command(sys.argv[1:])})
    show(found, output)
    if out:
        write_result(found, out)
        progress.say(f"Saved {out}")
    if file and benchmark:
        with replacing(file) as scratch:
            scratch.write_text(benchmark[1], encoding="utf-8")
        progress.say(f"Wrote a benchmark of {benchmark[0]} to {file}. Edit its `candidate`, and then:")
        for command in (["run", str(file)], ["model", source, "--patch", str(file)]):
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
    if file.exists():
        raise InputError(
            f"{file} exists, and may hold your edits. Give --emit another FILE.py, with --module."
        )
    return file, module
