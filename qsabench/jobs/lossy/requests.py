"""What a lossy comparison asks of its worker. No request is longer than a few loops."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qsabench.jobs.lossy.plan import QualityPlan
from qsabench.lossy.records import SearchStep, SeedPair
from qsabench.result.quality import ModuleEffect
from qsabench.result.trial import Side, Trial
from qsabench.worker.session import Session

if TYPE_CHECKING:
    from qsabench.lossy.setting import Setting


@dataclass(frozen=True)
class ModuleFindings:
    by_module: list[ModuleEffect]
    spared: list[str] | None


def open_setting(session: Session, case: int, trial: Trial) -> str:
    """Have the worker hold a trial's setting. The answer is the hash of its inputs."""
    from qsabench.lossy.setting import LossyCase

    setup = session.setup(case)
    assert isinstance(setup.case, LossyCase)
    session.hold(setup.case.setting(trial))
    return setup.inputs.hash


def run_pair(session: Session, seed: int, order: list[Side], with_floor: bool) -> SeedPair:
    return _setting(session).pair(seed, order, with_floor)


@dataclass(frozen=True)
class _ModuleSearch:
    stages: Generator[SearchStep, None, ModuleFindings]


def start_search(session: Session, plan: QualityPlan) -> None:
    """Begin to rank the held setting's modules. `continue_search` does the work."""
    session.hold(_ModuleSearch(_stages(_setting(session), plan, session.job.settings.seed)))


def _stages(setting: "Setting", plan: QualityPlan, seed: int) -> Generator[SearchStep, None, ModuleFindings]:
    from qsabench.lossy.by_module import effects_by_module
    from qsabench.lossy.choosing import modules_to_spare

    effects, spared = (yield from effects_by_module(setting, seed)), None
    if plan.spare:
        ranked = [each.path for each in effects]
        spared = yield from modules_to_spare(setting, ranked, seed, plan.seeds)
    return ModuleFindings(effects, spared)


def continue_search(session: Session) -> SearchStep | ModuleFindings:
    try:
        return next(session.held(_ModuleSearch).stages)
    except StopIteration as end:
        findings: ModuleFindings = end.value
        return findings


def _setting(session: Session) -> "Setting":
    from qsabench.lossy.setting import Setting

    return session.held(Setting)
