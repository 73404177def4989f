"""One module of a model as a case, on the inputs that the model gives it. `profile --emit` writes these."""

import inspect
import os
from functools import partial
from pathlib import Path
from string import Template
from typing import Any

import mlx.core as mx

from qsabench.arrays import finish
from qsabench.arrays.walk import CONSTANTS, leaves
from qsabench.base.errors import unknown
from qsabench.case.case import Candidate, Case, Deferred
from qsabench.models.block import arguments_of
from qsabench.models.calls import arrays_in, find_modules, separate_copy
from qsabench.models.checkpoint import Access
from qsabench.models.fresh import vary_constant_weights
from qsabench.models.load import load, names_a_function
from qsabench.models.phases import phase_of
from qsabench.models.variant import Patch, Variant, patched, replace_modules, stock

_FILE = Template('''\
"""A benchmark of one module on its real inputs, and a patch that puts the same change into the whole model.

Edit `candidate`. Then use this file with `qsabench run`, and with `qsabench model --patch`.
"""

${imports}import qsabench

MODEL = $model
PATH = $path


def candidate(module):
    """Return what takes the place of this $kind. Prepare any weights here, outside the clock."""

    def call($parameters):
        return module($arguments)

    return call


def patch(model):
    qsabench.replace_modules(model, PATH, candidate)


@qsabench.benchmark($axes)
def $name($axis_names):
    return qsabench.module_case($case)
''')


def module_case(
    model: str,
    path: str,
    candidate: Patch,
    phase: str = "prefill",
    tokens: int | None = None,
    *,
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> Case:
    """The first module at `path` against `candidate(module)`, on the arguments of its first call.

    That is in the `phase` "prefill" or "decode" of a language model, with a prompt of so many `tokens`.
    """
    if phase not in ("prefill", "decode"):
        raise unknown("phase", phase, ("prefill", "decode"), "module_case")
    loaded = load(model, Access.of({"trust_remote_code": trust_remote_code, "revision": revision}))
    loaded.require_mlx("taken apart")
    vary_constant_weights(loaded.model, by_path=False)
    work = phase_of(loaded, tokens, 1 if phase == "decode" else None)
    control = stock(loaded)
    place, module = next(iter(find_modules(loaded.model, path, "module_case").items()))
    args, kwargs = arguments_of(module, loaded.model, partial(work.step, control, *work.arguments(control)))
    given = dict(enumerate(args)) | kwargs
    finish(arrays_in(given))
    held = {key: value for key, value in given.items() if not _is_plain(value)}

    def call(side: Variant, inputs: dict[Any, Any], state: dict[Any, Any] | None = None) -> Any:
        values = inputs | (state or {})
        return side(*(values[at] for at in range(len(args))), **{key: values[key] for key in kwargs})

    def build(_: object) -> Candidate:
        whole = patched(loaded, lambda twin: replace_modules(twin, place, candidate))
        return Candidate(partial(call, Variant(find_modules(whole.model, place, "")[place], whole.edits)))

    return Case(
        inputs=({key: value for key, value in given.items() if key not in held},),
        state=partial(separate_copy, held) if held else None,
        control=partial(call, Variant(module)),
        candidates={"candidate": Deferred(build)},
    )


def benchmark_source(
    source: str,
    model: Any,
    path: str,
    prompts: list[int],
    decodes: bool,
    folder: str = ".",
    revision: str | None = None,
) -> tuple[str, str]:
    """The whole path of the modules at `path`, and a file for them, to be saved in `folder`.

    A module with inputs has no `prompts`. Consent to run a model's own Python is never written down.
    """
    found = find_modules(model, path, "--emit")
    module = next(iter(found.values()))
    parts = zip(*(each.split(".") for each in found), strict=True)
    path = ".".join(names[0] if len(set(names)) == 1 else "*" for names in parts)
    name = ["module", *filter(str.isidentifier, path.split("."))][-1]
    if len({type(each) for each in find_modules(model, path, "--emit").values()}) > 1:
        path += f":{type(module).__name__}"
    parameters = list(inspect.signature(module).parameters.values()) if callable(module) else []
    if not all(map(_can_be_written, parameters)):
        written = passed = "*args, **kwargs"
    else:
        written = ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
        passed = ", ".join(each.name for each in parameters)
    phases = ["prefill", "decode"] if decodes else ["prefill"]
    is_relative = (names_a_function(source) or Path(source).is_dir()) and not source.startswith(("/", "~"))
    beside = os.path.relpath(Path(source), Path(folder).resolve())
    case = "MODEL, PATH, candidate"
    if prompts:
        case += ", phase, tokens, trust_remote_code=trust_remote_code"
    if revision:
        case += f", revision={revision!r}"
    return path, _FILE.substitute(
        imports="from pathlib import Path\n\n" if is_relative else "",
        model=f"str(Path(__file__).parent / {beside!r})" if is_relative else repr(source),
        path=repr(path),
        kind=type(module).__name__,
        parameters=written,
        arguments=passed,
        name=f"{name}_alone",
        axes=f"phase={phases}, tokens={prompts}" if prompts else "",
        axis_names="phase, tokens, trust_remote_code=False" if prompts else "",
        case=case,
    )


def _is_plain(value: Any) -> bool:
    """Anything else, such as a cache, may be changed by the call."""
    return all(
        isinstance(leaf, (mx.array, *CONSTANTS)) or hasattr(leaf, "dtype")
        for _, leaf in leaves(value, sealed=True)
    )


def _can_be_written(parameter: inspect.Parameter) -> bool:
    """Whether the file can repeat the parameter: its default is a literal, and it hides no name."""
    is_literal = parameter.default is parameter.empty or type(parameter.default) in (*CONSTANTS, bool)
    return is_literal and parameter.kind == parameter.POSITIONAL_OR_KEYWORD and parameter.name != "module"
