"""`qsabench merge`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from qsabench.base.errors import InputError
from qsabench.cli import options as o

_MOST_NAMED = 20


def merge(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="The shards' results.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The joined result.")],
    output: o.Output = o.Format.TABLE,
) -> None:
    """Join the shards of one run.

    It exits 1 if a trial failed or is in none of them.
    """
    from qsabench.base.destination import Destination
    from qsabench.cli.output import show
    from qsabench.report.text import one_line
    from qsabench.result import merge as joining
    from qsabench.result.kinds import RESULT
    from qsabench.result.read import read_result
    from qsabench.result.write import to_bytes

    if repeated := [file for index, file in enumerate(files) if file in files[:index]]:
        raise InputError(f"{repeated[0]} is given twice. Give each shard once.")
    parts = {file: read_result(file) for file in files}
    # Adding a late shard to an earlier merge updates that file, which is this command's job.
    kept = [file for file, part in parts.items() if part.shard or part.complete]
    destination = Destination(out, RESULT, kept).check()
    merged, missing = joining.merge(parts)
    destination.write(to_bytes(merged))
    show(merged, output)
    lines = [f"Missing: shard {name}" for name in joining.absent_shards(parts)[:_MOST_NAMED] if missing]
    lines += [f"Missing: {identifier}" for identifier in missing[:_MOST_NAMED]]
    if len(missing) > _MOST_NAMED:
        lines.append(f"Missing: {len(missing) - _MOST_NAMED:,} more trials")
    for line in [*lines, f"Saved {out}"]:
        print(one_line(line), file=sys.stderr)
    if missing or merged.failed:
        raise typer.Exit(o.Exit.FINDING)
