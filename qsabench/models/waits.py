"""Evaluating some arrays by themselves, and taking the cost of that off their time."""

from typing import Any

import mlx.core as mx
import numpy as np

from qsabench.arrays import finish
from qsabench.clocks.wall import Clock
from qsabench.machine.backend import active_backend
from qsabench.models.calls import submit

_SAMPLES, _CHAIN = 15, 9
# Sizes of square matrices to multiply. None is tried beyond the first whose product takes this many seconds.
_SIZES, _LONG_S = (16, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144), 5e-4


class Waits:
    """A long wait for a GPU costs more than a short one, since threads fall asleep in it.

    So the cost is measured for work of several lengths, each of which is known from a chain of it.
    """

    def __init__(self, wall: Clock) -> None:
        self._wall, self.on_gpu = wall, active_backend() != "cpu"
        self._seen, self._surplus, launches = list[float](), list[float](), list[float]()
        for size in _SIZES if self.on_gpu else _SIZES[:1]:
            alone, chain = (np.array(self._split(*self._products(size, n))) for n in (1, _CHAIN))
            launch, work = np.maximum(chain - alone, 0) / (_CHAIN - 1)
            launches.append(max(0.0, alone[0] - launch))
            self._seen.append(max([alone[1], *self._seen]))
            self._surplus.append(max(0.0, alone[1] - work))
            if work > _LONG_S:
                break
        self._launch = launches[0]

    def evaluate(self, arrays: list[mx.array]) -> tuple[float, float]:
        """The seconds that it takes to launch their work, and then to wait for it."""
        start = self._wall.seconds()
        submit(arrays)
        launched = self._wall.seconds()
        # Not `mx.synchronize`: on CUDA it wakes two threads, at a cost that depends on how long they slept.
        mx.eval(arrays)
        return launched - start, self._wall.seconds() - launched

    def corrected(self, launch: Any, wait: Any) -> tuple[Any, Any]:
        """The host's and the device's seconds, as they would be in the middle of other work."""
        launch, wait = self._split(launch, wait)
        surplus = np.interp(wait, self._seen, self._surplus)
        return np.maximum(launch - self._launch, 0), np.maximum(wait - surplus, 0)

    def _split(self, launch: Any, wait: Any) -> tuple[Any, Any]:
        # On a CPU the work starts during the launch, and may take its core.
        return (launch, wait) if self.on_gpu else (0 * launch, launch + wait)

    def _products(self, size: int, length: int) -> tuple[float, float]:
        finish([x := mx.contiguous(mx.zeros((size, size)))])
        times = []
        for _ in range(_SAMPLES):
            y = x
            for _ in range(length):
                y = y @ x
            times.append(self.evaluate([y]))
        launch, wait = np.median(times, axis=0)
        return launch, wait
