"""What a lossy comparison asks of its worker. No request is longer than a few loops."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qsabench.jobs.lossy.plan import QualityPlan
from qsabench.lossy.records import SearchStep, SeedPair
from qsabench.result.quality import ModuleEffect
from qsabench.result.trial import Side, Trial
from qsabench.worker.protocol import Request
from qsabench.worker.session import Session

if TYPE_CHECKING:
    from qsabench.lossy.setting import Setting


@dataclass(frozen=True)
class ModuleFindings:
    by_module: list[ModuleEffect]
    spared: list[str] | None


@dataclass(frozen=True)
class OpenSetting(Request[str]):
    """Have the worker hold a trial's setting. The answer is the hash of its inputs."""

    case: int
    trial: Trial

    def serve(self, session: Session) -> str:
        from qsabench.lossy.setting import LossyCase

        setup = session.setup(self.case)
        assert isinstance(setup.case, LossyCase)
        session.hold(setup.case.setting(self.trial))
        return setup.inputs.hash


@dataclass(frozen=True)
class RunPair(Request[SeedPair]):
    seed: int
    order: list[Side]
    with_floor: bool

    def serve(self, session: Session) -> SeedPair:
        return _setting(session).pair(self.seed, self.order, self.with_floor)


@dataclass(frozen=True)
class _ModuleSearch:
    stages: Generator[SearchStep, None, ModuleFindings]


@dataclass(frozen=True)
class StartSearch(Request[bool]):
    """Begin to rank the held setting's modules. `ContinueSearch` does the work."""

    plan: QualityPlan

    def serve(self, session: Session) -> bool:
        session.hold(_ModuleSearch(self._stages(_setting(session), session.job.settings.seed)))
        return True

    def _stages(self, setting: "Setting", seed: int) -> Generator[SearchStep, None, ModuleFindings]:
        from qsabench.lossy.by_module import effects_by_module
        from qsabench.lossy.choosing import modules_to_spare

        effects, spared = (yield from effects_by_module(setting, seed)), None
        if self.plan.spare:
            ranked = [each.path for each in effects]
            spared = yield from modules_to_spare(setting, ranked, seed, self.plan.seeds)
        return ModuleFindings(effects, spared)


@dataclass(frozen=True)
class ContinueSearch(Request[SearchStep | ModuleFindings]):
    def serve(self, session: Session) -> SearchStep | ModuleFindings:
        try:
            return next(session.held(_ModuleSearch).stages)
        except StopIteration as end:
            findings: ModuleFindings = end.value
            return findings


def _setting(session: Session) -> "Setting":
    from qsabench.lossy.setting import Setting

    return session.held(Setting)
