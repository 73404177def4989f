"""A whole model: the stock one against each patch, or against another checkpoint."""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, NoReturn

import qsabench
from qsabench.base.errors import InputError
from qsabench.case.benchmark import Benchmark
from qsabench.case.tolerance import Tolerance
from qsabench.lossy.setting import LossyCase
from qsabench.lossy.work import Loop, PhaseWork
from qsabench.models.load import LanguageModel, ModuleWithInputs
from qsabench.models.phases import Decode, Forward, Phase, Prefill, default_tokens
from qsabench.models.request import ModelRequest
from qsabench.models.rounding import unlimited
from qsabench.models.study import Study


def model_benchmarks(settings: Mapping[str, Any], tolerance: Tolerance | None = None) -> list[Benchmark]:
    """One benchmark for each phase. Their functions name the other settings only so that --set may."""
    request = ModelRequest.of(settings, tolerance)
    # Varying reads the weights, which is work for a trial and its time limit.
    asked, loaded = cache(request.with_varied_weights), request.loaded
    if "quality" in settings:
        loaded.require_mlx("judged for its quality")

    def case(phase_of: Callable[[Any], Phase]) -> qsabench.Case:
        if "quality" in settings:
            return _lossy_phase(request, phase_of)
        return _swept(asked(), phase_of(loaded))

    if "loop" in settings:
        work = Loop.named(str(settings["loop"]), loaded)

        @qsabench.benchmark("loop")
        def sampling(
            model: str, loop: str, patch: object = None, sweep: object = None, quality: object = None
        ) -> qsabench.Case:
            return _loop(request, work)

        return [sampling]

    if isinstance(loaded, ModuleWithInputs):

        @qsabench.benchmark()
        def forward(
            model: str,
            patch: object = None,
            against: object = None,
            trust_remote_code: bool = False,
            sweep: object = None,
            quality: object = None,
        ) -> qsabench.Case:
            return case(Forward)

        return [forward]

    sizes: dict[str, Any] = {"prefill": lambda backend: default_tokens(backend)[0]}
    if "batch" in settings:
        sizes["batch"] = 1

    @qsabench.benchmark("prefill", **sizes)
    def reading(
        prefill: int,
        model: str,
        batch: int = 1,
        patch: object = None,
        against: object = None,
        decode: object = None,
        trust_remote_code: bool = False,
        revision: object = None,
        text: object = None,
        sweep: object = None,
        quality: object = None,
    ) -> qsabench.Case:
        return case(lambda model: Prefill(model, prefill, batch))

    @qsabench.benchmark("decode", **sizes, decode=lambda backend: default_tokens(backend)[1])
    def writing(prefill: int, decode: int, batch: int = 1) -> qsabench.Case:
        return case(lambda model: Decode(model, prefill, decode, batch))

    return [reading] if settings.get("decode") == 0 else [reading, writing]


def _swept(asked: ModelRequest, phase: Phase) -> qsabench.Case:
    """The phase's case, in which a patch is a candidate for each choice of its keywords."""
    settings = [(name, keywords) for name in asked.patches for keywords in asked.keywords.get(name, [{}])]
    # No file's name has a slash, so these names are no other candidate's.
    patches = {f"/{at}": partial(asked.patches[name], **given) for at, (name, given) in enumerate(settings)}
    case = Study(replace(asked, patches=dict(patches)), phase).case()
    candidates: dict[str, Any] = {name: [] for name in asked.patches} | dict(case.candidates)
    for key, (name, keywords) in zip(patches, settings, strict=True):
        candidates[name].append(replace(candidates.pop(key), params=keywords))
    return replace(case, candidates=candidates)


def _lossy_phase(asked: ModelRequest, phase_of: Callable[[Any], Phase]) -> LossyCase:
    """Constant weights stay as they are, since the errors are to be those of the user's own model."""
    limits = asked.tolerance or unlimited(isinstance(asked.loaded, LanguageModel))
    case = _swept(replace(asked, tolerance=limits), phase_of(asked.loaded))
    own = {field.name: getattr(case, field.name) for field in fields(case)}
    return LossyCase(**own, asked=asked, work=PhaseWork(asked.loaded, phase_of))


def _loop(asked: ModelRequest, work: Loop) -> LossyCase:
    """It only names the trials. A loop is too long for the steps of an ordinary one."""

    def refuse(*_: Any) -> NoReturn:
        raise InputError("Only `qsabench model --loop` measures a loop.")

    candidates = {
        name: [qsabench.Deferred(refuse, params=keywords) for keywords in asked.keywords[name]]
        for name in asked.patches
    }
    inputs = (*work.loaded.inputs, *work.loaded.keywords.values())
    return LossyCase(
        control=qsabench.Deferred(refuse), inputs=inputs, candidates=candidates, asked=asked, work=work
    )
