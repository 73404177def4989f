"""`qsabench list`."""

import json
import textwrap
from typing import Annotated

import typer

from qsabench.cli import options as o


@o.job_flags(*o.SELECTING, "seed")
def list_trials(
    target: Annotated[
        str | None, typer.Argument(metavar="TARGET", help="A scenario or a benchmark file.")
    ] = None,
    *,
    given: o.Given,
    shard: o.Shard = None,
    output: o.PlainOutput = o.PlainFormat.TABLE,
) -> None:
    """Show the built-in scenarios, or a target's trials."""
    if target is None:
        _scenarios(output)
        return
    from qsabench.cli.output import ShownProgress
    from qsabench.jobs.flags import make_job
    from qsabench.jobs.select import in_shard, selected_trials
    from qsabench.report.text import one_line
    from qsabench.worker.client import WorkerClient
    from qsabench.worker.process import Launch

    job = make_job(target, o.make_flags(given))
    with WorkerClient(job, Launch(show_output=ShownProgress().say), measuring=False) as client:
        trials = [each.trial for each in in_shard(selected_trials(client), o.parse_shard(shard))]
    if output is o.PlainFormat.JSON:
        fields = {"id", "group", "variant", "params", "error"}
        print(json.dumps({"trials": [trial.model_dump(include=fields) for trial in trials]}, indent=1))
    else:
        for trial in trials:
            print(one_line(f"{trial.id}  ({trial.status}: {trial.error})" if trial.error else trial.id))
    if any(trial.failed for trial in trials):
        raise typer.Exit(o.Exit.FINDING)


def _scenarios(output: o.PlainFormat) -> None:
    from qsabench.jobs.scenario import builtin_scenarios, read_scenario

    descriptions = {name: read_scenario(path).description for name, path in builtin_scenarios().items()}
    if output is o.PlainFormat.JSON:
        entries = [{"name": name, "description": text} for name, text in descriptions.items()]
        print(json.dumps({"scenarios": entries}, indent=1))
    else:
        indent = max(map(len, descriptions)) + 2
        for name, text in descriptions.items():
            print(textwrap.fill(text, 80, initial_indent=name.ljust(indent), subsequent_indent=" " * indent))
