"""`qsabench capture`."""

import shlex
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qsabench.base.errors import InputError
from qsabench.cli.model import Model, Revision, Trust

if TYPE_CHECKING:
    from qsabench.capture.capture import Capture
    from qsabench.models.checkpoint import Access

_LARGEST_TEXT_MIB = 64


def capture(
    model: Model,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**20, help="Cut or repeat the text to this length.")
    ] = None,
    text: Annotated[str | None, typer.Option(help="The prompt. [default: a short built-in story]")] = None,
    text_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file that holds the prompt.")
    ] = None,
    layer: Annotated[
        int | None, typer.Option(metavar="N", help="A language model's block to record. [default: 0]")
    ] = None,
    weights: Annotated[bool, typer.Option(help="Save the linear layers' weights too.")] = True,
    block: Annotated[
        str | None, typer.Option(metavar="PATH", help="The module to record, such as blocks.3.")
    ] = None,
    call: Annotated[
        int, typer.Option(metavar="N", min=0, help="Which of the block's calls, such as a later step's.")
    ] = 0,
    row: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="One row of the block's batch, from 0.")
    ] = None,
    trust_remote_code: Trust = False,
    revision: Revision = None,
) -> None:
    """Save the activations and weights of one block of a model."""
    from qsabench.base.destination import Destination
    from qsabench.cli.output import warn
    from qsabench.machine.install import require_backend

    require_backend()
    from qsabench.capture.save import CAPTURE, write_capture
    from qsabench.models.checkpoint import Access
    from qsabench.models.load import names_a_function

    if text is not None and text_file is not None:
        raise InputError("Give --text or --text-file, not both.")
    if row is not None and not names_a_function(model):
        raise InputError("--row is for FILE.py:FUNCTION. A language model reads one text.")
    if layer is not None and block is not None:
        raise InputError("Give --layer or --block, not both.")
    for flag, value in {
        "--tokens": tokens,
        "--text": text,
        "--text-file": text_file,
        "--layer": layer,
        "--revision": revision,
    }.items():
        if value is not None and names_a_function(model):
            raise InputError(
                f"{flag} is for language models. The function gives the inputs of {model}, and --block PATH "
                "chooses a block inside it."
            )
    destination = Destination(out, CAPTURE, filter(None, [model.rpartition(":")[0], text_file])).check()
    with warnings.catch_warnings(record=True) as raised:
        if names_a_function(model):
            recorded = _from_function(model, block, call, row)
        else:
            prompt, access = _prompt(text, text_file), Access(trust_remote_code, revision)
            recorded = _from_language_model(model, prompt, tokens, layer or 0, block, access, call)
    names = [name for name in recorded if weights or not name.endswith(".weight")]
    size = write_capture(destination, {name: recorded[name] for name in names}, recorded.recipe)
    # The gaps come from the recipe, because the user's file may have silenced Python's warnings.
    gaps = recorded.recipe.gaps or ""
    for message in dict.fromkeys([*(str(w.message) for w in raised if str(w.message) not in gaps), gaps]):
        if message:
            warn(message)
    _print_summary(recorded, names, out, size)


def _prompt(text: str | None, text_file: Path | None) -> str:
    from qsabench.base.files import read_text
    from qsabench.models.load import DEFAULT_TEXT_FILE

    if text is None:
        text = read_text(text_file or DEFAULT_TEXT_FILE, _LARGEST_TEXT_MIB).replace("\r\n", "\n")
    if not text.strip():
        raise InputError(
            f"{text_file or '--text'} holds no text. Give some, or leave it out for the default."
        )
    return text


def _from_language_model(
    model: str, text: str, tokens: int | None, layer: int, path: str | None, access: "Access", call: int
) -> "Capture":
    from qsabench.models.capture import capture_model
    from qsabench.report.text import one_line

    print(one_line(f"Running {path or f'block {layer}'} of {model}..."), file=sys.stderr)
    return capture_model(model, text, tokens, layer, path, access, call)


def _from_function(target: str, path: str | None, call: int, row: int | None) -> "Capture":
    from qsabench.importing.file import blaming
    from qsabench.models.block import find_block, record_inside
    from qsabench.models.load import load_function
    from qsabench.worker.loading import seed_now_and_at_import

    seed_now_and_at_import(0)
    loaded = load_function(target)
    loaded.require_mlx("captured")
    block = loaded.model if path is None else find_block(loaded.model, path)
    with blaming(f"The module from {target} failed on its inputs"):
        recorded = record_inside(
            loaded.model, block, partial(loaded.model, *loaded.inputs, **loaded.keywords), call, row
        )
    return recorded.changed(model=loaded.name + (f", {path}" if path else ""))


def _print_summary(recorded: "Capture", names: list[str], out: Path, size: int) -> None:
    from qsabench.report.text import one_line

    width = max(map(len, names))
    for name in names:
        print(one_line(f"{name:<{width}}  {recorded.dtype(name):<8}  {list(recorded.shape(name))}"))
    if "q" in recorded:
        print(f"Before the attention: {recorded.preparation().summary()}.")
        print("A replay of q, k and v gives the block's own attention output.")
    for note in recorded.usage.notes:
        print(note)
    print(one_line(f"Saved {out} ({size / 1e6:.1f} MB)."))
    if "q" in recorded:
        print(one_line(f"Next: qsabench run attention --capture {shlex.quote(str(out))}"))
