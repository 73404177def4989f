"""The worker's part of `doctor`."""

import sys
from dataclasses import dataclass

from qsabench import arrays
from qsabench.clocks import clock_type
from qsabench.jobs.calibrate.requests import MeasureFloor
from qsabench.machine.backend import active_backend
from qsabench.result.checkup import Finding
from qsabench.worker.protocol import Request
from qsabench.worker.session import Session


@dataclass(frozen=True)
class CheckBackend(Request[Finding]):
    def serve(self, session: Session) -> Finding:
        arrays.adapter("mlx.core").check_device()
        name = active_backend()
        if sys.platform == "darwin" and name != "metal":
            return Finding(kind="backend", name="MLX", status="failed", detail="MLX finds no Apple GPU")
        return Finding(kind="backend", name="MLX", status="ok", detail=name)


@dataclass(frozen=True)
class CheckClock(Request[Finding]):
    name: str

    def serve(self, session: Session) -> Finding:
        if why := clock_type(self.name).unavailable():
            # An NVIDIA GPU should have every clock.
            broken = active_backend() == "cuda"
            return Finding(kind="clock", name=self.name, status="failed" if broken else "skipped", detail=why)
        floor = MeasureFloor(self.name).serve(session)
        return Finding(
            kind="clock", name=self.name, status="ok", floor_ms=floor.floor_ms, tick_ms=floor.tick_ms
        )


@dataclass(frozen=True)
class ListKernels(Request[list[str]]):
    def serve(self, session: Session) -> list[str]:
        # Imported on use, here and below, because the command's own process does without MLX.
        from qsabench.suites.kernel_checks import kernel_names

        return kernel_names()


@dataclass(frozen=True)
class CheckKernel(Request[Finding]):
    index: int

    def serve(self, session: Session) -> Finding:
        from qsabench.suites.kernel_checks import check_kernel

        return check_kernel(self.index)
