"""A worker that tunes. Each config is a request of its own, so that a crash or a hang has an owner."""

import mmap
import random
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from qsabench.case.case import Candidate
from qsabench.case.space import Config
from qsabench.checks.failure import users_code
from qsabench.jobs.tune.configs import check_wanted, configs_of, entry_for
from qsabench.result.ids import is_wanted
from qsabench.result.settings import Settings
from qsabench.result.trial import Trial
from qsabench.tables.keys import encode_key
from qsabench.trial.pipeline import run_trial
from qsabench.trial.race import CheckedRace, Standings
from qsabench.worker.session import Session

VARIANT = "tuned"
# A race pauses this often, so that the time limit of a request can tell a hang.
_PAUSE_AFTER_S = 0.5
_NO_CONFIG = -1


class RunningConfig:
    """Which config a worker is running, kept in a file that the command can still read after a crash.

    Both processes map the file, so noting a number costs no system call.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("ab+") as file:
            file.truncate(8)
            self._cell = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        self.note(None)

    @property
    def number(self) -> int | None:
        return None if self._cell[0] == _NO_CONFIG else self._cell[0]

    def note(self, number: int | None) -> None:
        self._cell[0] = _NO_CONFIG if number is None else number


@dataclass(frozen=True)
class ShapeConfigs:
    """A case's one trial, its key in the table, the configs to choose among, and all configs' fields."""

    trial: Trial
    key: str
    configs: list[Config]
    fields: list[str]


def list_configs(session: Session, index: int) -> ShapeConfigs | None:
    case = session.build(index).case
    if not (configs := configs_of(case)):
        return None
    trial = session.points[index].blank_trial(VARIANT, {}, case.flat_params)
    settings = {key: value for key, value in session.job.params.items() if key not in session.keys}
    check_wanted(configs, settings)
    return ShapeConfigs(
        trial=trial,
        key=encode_key(trial.params if case.shape is None else case.shape),
        configs=[config for config in configs if is_wanted(config, settings)],
        fields=list({name: None for config in configs for name in config}),
    )


def begin_race(session: Session, case: int, running: str) -> None:
    """`running` is the path of a `RunningConfig`."""
    session.hold(None)
    note = RunningConfig(Path(running)).note
    race = session.hold(CheckedRace(session.setup(case), session.control(case), note))
    session.resources.enter_context(closing(race))


def admit_config(session: Session, case: int, config: Config, number: int | None) -> None:
    """Check a config, and with a `number` enter it for the race."""
    session.held(CheckedRace).admit(number, _candidate(session, case, config))


def run_race(session: Session, identifier: str, budget: float) -> Standings | None:
    """Gives None at a pause."""
    coin = random.Random(f"{session.job.settings.seed}/{identifier}/race")
    return session.held(CheckedRace).run(budget, coin, _PAUSE_AFTER_S)


def measure_config(
    session: Session, case: int, blank: Trial, config: Config, rival: Config | None, settings: Settings
) -> Trial:
    """A whole trial of `config` on fresh samples, against the config `rival` or else the control."""
    session.hold(None)
    setup, control = replace(session.setup(case), settings=settings), session.control(case)
    if rival is not None:
        control = _candidate(session, case, rival)
    return session.after(run_trial(blank, setup, control, _candidate(session, case, config)))


def _candidate(session: Session, case: int, config: Config) -> Candidate:
    setup = session.setup(case)
    session.attempts.subjects["candidate"] = f"{case} {config}"
    with users_code("set-up"):
        return setup.built(entry_for(setup.case, config))
