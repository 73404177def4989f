"""The highest rates that MLX reaches on its device, in a worker."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qsabench.machine.backend import active_backend
from qsabench.result.schema import Peaks
from qsabench.worker.protocol import Request
from qsabench.worker.session import Session

# Several times any last-level cache.
_CPU_COPY_BYTES, _GPU_COPY_BYTES = 2**28, 2**29
# Matrices grow until a product takes this long, which keeps a slow device's calibration short.
_WIDTHS = (512, 1024, 2048, 4096, 8192)
_LONGEST_PRODUCT_S = 0.01
_COPY_S, _EACH_WIDTH_S = 0.5, 0.2
# A chain of this length buries its launch and its wait.
_CHAIN_S, _MOST_STEPS = 0.03, 256


@dataclass(frozen=True)
class MeasurePeaks(Request[Peaks]):
    def serve(self, session: Session) -> Peaks:
        import mlx.core as mx

        on_cpu = active_backend() == "cpu"
        size, dtype = (_CPU_COPY_BYTES, "float32") if on_cpu else (_GPU_COPY_BYTES, "bfloat16")
        # MLX shares a buffer where it could copy it. Negating reads and writes every byte once.
        copy_s = _quickest_step(mx.negative, mx.arange(size // 4, dtype=mx.float32), _COPY_S)
        flops_per_s = 0.0
        for width in _WIDTHS:
            # Random values draw the power that real ones do, and at this scale a chain's stay finite.
            matrix = (mx.random.normal((width, width)) / math.sqrt(width)).astype(getattr(mx, dtype))
            product_s = _quickest_step(matrix.__matmul__, matrix, _EACH_WIDTH_S)
            flops_per_s = max(flops_per_s, 2 * width**3 / product_s)
            if product_s > _LONGEST_PRODUCT_S:
                break
        mx.clear_cache()
        return Peaks(
            copy_gb_per_s=2 * size / copy_s / 1e9, matmul_tflop_per_s=flops_per_s / 1e12, matmul_dtype=dtype
        )


def _quickest_step(step: Callable[[Any], Any], start: Any, seconds: float) -> float:
    """The seconds that `step` takes in the quickest of some chains of it."""
    import mlx.core as mx

    mx.eval(step(start))
    best, steps, end = math.inf, 1, time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or math.isinf(best):
        value = start
        for _ in range(steps):
            value = step(value)
        mx.eval(value)
        best = min(best, (time.perf_counter() - began) / steps)
        steps = min(math.ceil(_CHAIN_S / best), _MOST_STEPS)
    return best
