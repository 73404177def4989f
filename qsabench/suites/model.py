"""A whole model: the stock one against each patch, or against another checkpoint."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import qsabench
from qsabench.case.benchmark import Benchmark
from qsabench.case.tolerance import Tolerance
from qsabench.models.load import ModuleWithInputs
from qsabench.models.phases import Decode, Forward, Prefill, default_tokens
from qsabench.models.request import ModelRequest
from qsabench.models.study import Study


def model_benchmarks(settings: Mapping[str, Any], tolerance: Tolerance | None = None) -> list[Benchmark]:
    """One benchmark for each phase. Their functions name the other settings only so that --set may."""
    request = ModelRequest.of(settings, tolerance)
    # Varying reads the weights, which is work for a trial and its time limit.
    asked, loaded = cache(request.with_varied_weights), request.loaded
    if isinstance(loaded, ModuleWithInputs):

        @qsabench.benchmark()
        def forward(
            model: str, patch: object = None, against: object = None, trust_remote_code: bool = False
        ) -> qsabench.Case:
            return Study(asked(), Forward(loaded)).case()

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
    ) -> qsabench.Case:
        return Study(asked(), Prefill(loaded, prefill, batch)).case()

    @qsabench.benchmark("decode", **sizes, decode=lambda backend: default_tokens(backend)[1])
    def writing(prefill: int, decode: int, batch: int = 1) -> qsabench.Case:
        return Study(asked(), Decode(loaded, prefill, decode, batch)).case()

    return [reading] if settings.get("decode") == 0 else [reading, writing]
