"""The command line. Each command imports its work only when it is called, so that --help is quick."""

import io
import os
import signal
import sys
from typing import Annotated

import typer

import qsabench
from qsabench.base.errors import InputError
from qsabench.cli import (
    calibrate,
    capture,
    check,
    compare,
    doctor,
    gate,
    golden,
    list_trials,
    merge,
    model,
    profile,
    report,
    run,
    tune,
)
from qsabench.cli.actions_log import without_commands
from qsabench.cli.options import Exit

app = typer.Typer(
    add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False
)
app.command()(run.run)
app.command()(check.check)
app.command("list")(list_trials.list_trials)
app.command()(report.report)
app.command()(model.model)
app.command()(profile.profile)
app.command()(capture.capture)
app.command()(compare.compare)
app.command()(gate.gate)
app.command()(tune.tune)
app.command()(merge.merge)
app.command()(calibrate.calibrate)
app.command()(doctor.doctor)
app.add_typer(golden.app, name="golden")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"qsabench {qsabench.__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Is the candidate faster than the control, and does it compute the same?

    Start with `qsabench run attention`. Exit codes: 0 fine, 1 a finding, 2 the command could not do its
    job, 130 interrupted.
    """


def main() -> None:
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
            if os.environ.get("GITHUB_ACTIONS") == "true":
                setattr(sys, name, without_commands(stream))
    # These unwind as Ctrl-C does, so that workers and scratch folders go too. `nohup` ignores SIGHUP.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="qsabench")
    except InputError as error:
        _refuse(str(error))
    except KeyboardInterrupt:
        sys.exit(Exit.INTERRUPTED)
    except OSError as error:
        # Whatever is still buffered would fail again when Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _refuse(f"{error.filename or 'the output could not be written'}: {error.strerror or error}.")


def _refuse(message: str) -> None:
    from qsabench.report.text import printable

    print(f"error: {printable(message)}", file=sys.stderr)
    sys.exit(Exit.UNABLE)
