"""A whole model: the stock one against each patch, or against another checkpoint."""

from collections.abc import Mapping
from typing import Any

import qsabench
from qsabench.case.benchmark import Benchmark
from qsabench.models.load import ModuleWithInputs
from qsabench.models.phases import Decode, Forward, Prefill, default_tokens
from qsabench.models.request import ModelRequest
from qsabench.models.study import Study


def model_benchmarks(settings: Mapping[str, Any]) -> list[Benchmark]:
    """One benchmark for each phase. Their functions name the other settings only so that --set may."""
    asked = ModelRequest.of(settings)
    loaded, sides = asked.loaded, (asked.patches, asked.others)
    if isinstance(loaded, ModuleWithInputs):

        @qsabench.benchmark()
        def forward(
            model: str, patch: object = None, against: object = None, trust_remote_code: bool = False
        ) -> qsabench.Case:
            return Study(loaded, Forward(loaded)).case(*sides)

        return [forward]

    @qsabench.benchmark("prefill", prefill=lambda backend: default_tokens(backend)[0])
    def reading(
        prefill: int,
        model: str,
        patch: object = None,
        against: object = None,
        decode: object = None,
        trust_remote_code: bool = False,
        revision: object = None,
    ) -> qsabench.Case:
        return Study(loaded, Prefill(loaded, prefill)).case(*sides)

    @qsabench.benchmark(
        "decode",
        prefill=lambda backend: default_tokens(backend)[0],
        decode=lambda backend: default_tokens(backend)[1],
    )
    def writing(prefill: int, decode: int) -> qsabench.Case:
        return Study(loaded, Decode(loaded, prefill, decode)).case(*sides)

    return [reading] if settings.get("decode") == 0 else [reading, writing]
