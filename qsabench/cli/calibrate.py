"""`qsabench calibrate`."""

import sys
from typing import Annotated

import typer

from qsabench.cli import options as o


@o.job_flags("threshold", "budget", "clock", "seed", budget="A trial's sampling. [default: 0.5]")
def calibrate(
    seconds: Annotated[
        float, typer.Option(metavar="SECONDS", min=1, max=3600, help="About how long to take.")
    ] = 30,
    *,
    given: o.Given,
    out: o.SaveJson = None,
    output: o.PlainOutput = o.PlainFormat.TABLE,
) -> None:
    """Measure what this machine can resolve, and a threshold for CI."""
    from rich.text import Text

    from qsabench.cli.output import ShownProgress, print_text, warn
    from qsabench.jobs.calibrate import calibrate as work
    from qsabench.report.of_calibration import lines_of_calibration
    from qsabench.result.kinds import CALIBRATION

    o.check_amount("--seconds", seconds)
    flags = o.make_flags(given)
    file = o.destination(out, CALIBRATION)
    with ShownProgress() as progress:
        found = work.calibrate(seconds, flags.measure, progress)
    document = found.model_dump_json(indent=1) + "\n"
    if file:
        file.write(document.encode())
    if output is o.PlainFormat.JSON:
        sys.stdout.write(document)
    else:
        print_text(Text("\n".join(lines_of_calibration(found))), sys.stdout)
    for message in dict.fromkeys(warning.message for warning in found.warnings):
        warn(message)
