"""`qsabench capture`."""

import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from qsabench.base.errors import InputError

_LARGEST_TEXT_MIB = 64


def capture(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face name, or a local folder.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file to write.")],
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**20, help="Cut or repeat the text to this length.")
    ] = None,
    text: Annotated[str | None, typer.Option(help="The prompt. [default: a short built-in story]")] = None,
    text_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file that holds the prompt.")
    ] = None,
    layer: Annotated[int, typer.Option(metavar="N", help="The block to record, from 0.")] = 0,
    weights: Annotated[bool, typer.Option(help="Save the linear layers' weights too.")] = True,
) -> None:
    """Save a model's first-block activations and weights."""
    from qsabench.base.files import check_writable, read_text
    from qsabench.base.install import require_backend
    from qsabench.cli.output import warn
    from qsabench.report.text import one_line

    if text is not None and text_file is not None:
        raise InputError("Give --text or --text-file, not both.")
    require_backend()
    from qsabench.capture.model import DEFAULT_TEXT_FILE, capture_model
    from qsabench.capture.save import save_capture

    if text is None:
        text = read_text(text_file or DEFAULT_TEXT_FILE, _LARGEST_TEXT_MIB).replace("\r\n", "\n")
    if not text.strip():
        raise InputError(
            f"{text_file or '--text'} holds no text. Give some, or leave it out for the default."
        )
    check_writable(out)
    print(one_line(f"Running block {layer} of {model}..."), file=sys.stderr)
    with warnings.catch_warnings(record=True) as raised:
        recorded = capture_model(model, text, tokens, layer)
    for message in dict.fromkeys(str(each.message) for each in raised):
        warn(message)
    names = [name for name in recorded if weights or not name.endswith(".weight")]
    save_capture(out, {name: recorded[name] for name in names}, **recorded.recipe.model_dump())

    width = max(map(len, names))
    for name in names:
        print(one_line(f"{name:<{width}}  {recorded.dtype(name):<8}  {list(recorded.shape(name))}"))
    for note in recorded.usage.notes:
        print(note)
    if "q" in recorded:
        print("A replay of q, k and v gives the block's own attention output.")
    print(one_line(f"Saved {out} ({out.stat().st_size / 1e6:.1f} MB)."))
    if "q" in recorded:
        print(one_line(f"Next: qsabench run attention --capture {shlex.quote(str(out))}"))
