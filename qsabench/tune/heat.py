"""One shape's configs in a worker: checking each against the control, then racing those that passed."""

import gc
import math
import random
from contextlib import ExitStack

from qsabench.case.case import Candidate, Case
from qsabench.result.settings import Settings
from qsabench.stats.race import Race
from qsabench.timing.arms import Arm, Failure, changed_inputs, users_code
from qsabench.timing.calls import Call
from qsabench.timing.clocks import Clock
from qsabench.timing.fingerprint import fingerprint
from qsabench.timing.inputs import Inputs
from qsabench.timing.numerics import compare
from qsabench.timing.plan import is_gpu_work, warmed_timer
from qsabench.timing.poison import poison_free_buffers
from qsabench.timing.sampling import collector_paused
from qsabench.timing.timer import Timer
from qsabench.tune.breadcrumb import Breadcrumb
from qsabench.tune.messages import Standings

# A launch costs the host many times what a short kernel costs the device, and rounds average ticks too.
_MOST_DEVICE_REPEATS = 8
_FEWEST_ROUNDS = 3
# A race is run in laps of about this long, so that the time limit of a request can tell a hang.
_LAP_S = 0.5


class Heat:
    def __init__(
        self,
        case: Case,
        control: Candidate,
        inputs: Inputs,
        settings: Settings,
        crumb: Breadcrumb,
        wall: Clock,
    ) -> None:
        self._case, self._inputs, self._settings, self._crumb, self._wall = (
            case,
            inputs,
            settings,
            crumb,
            wall,
        )
        self._control = Arm("control", control.fn, inputs, case.view, wall)
        self._calls: dict[int, Call] = {}
        self._accepted: set[str] = set()
        # Only one arm is kept whole: each holds its outputs.
        self._quickest: tuple[float, Arm] | None = None
        self._tracing = ExitStack()
        self._running: tuple[Race, Timer] | None = None
        self._seconds = 0.0

    def close(self) -> None:
        self._tracing.close()

    def check(self, candidate: Candidate) -> Arm:
        """Raises a `Failure` unless the candidate's outputs are right."""
        poison_free_buffers(self._control.raw_leaves.values())
        arm = Arm("candidate", candidate.fn, self._inputs, self._case.view, self._wall)
        # Most configs give the same bits, which need judging once.
        if (bits := fingerprint(arm.first)) not in self._accepted:
            if problem := compare(self._control.first, arm.first, self._case.tolerance).problem:
                raise Failure("mismatch", problem)
            self._accepted.add(bits)
        return arm

    def admit(self, number: int, candidate: Candidate) -> None:
        arm = self.check(candidate)
        arm.call = self._crumb.marking(number, arm.call)
        with users_code("candidate"):
            ms = self._wall.time(arm.call, 1).ms
        self._calls[number] = arm.call
        if self._quickest is None or ms < self._quickest[0]:
            self._quickest = ms, arm

    def lap(self, seconds: float, coin: random.Random) -> Standings | None:
        """Race on. Gives the standings once they are settled, or `seconds` are spent in all."""
        numbers, calls = list(self._calls), list(self._calls.values())
        with users_code("candidate"), collector_paused():
            if self._running is None:
                timer = self._warmed_timer(self._settings)
                self._running = Race(len(calls), self._settings.threshold, timer.tick_ms, coin), timer
            race, timer = self._running
            lap_ends = self._seconds + _LAP_S
            while not race.finished and (self._seconds < seconds or race.rounds < _FEWEST_ROUNDS):
                if self._seconds > lap_ends:
                    return None
                order, start = race.next_order(), self._wall.seconds()
                race.record(order, [each.ms for each in timer.sample_each([calls[each] for each in order])])
                self._seconds += self._wall.seconds() - start
                gc.collect(0)
        self.close()
        self._check_inputs()
        return Standings(
            ties=[numbers[runner] for runner in race.ties()],
            behind_pct={numbers[at]: round(100 * math.expm1(gap.behind), 2) for at, gap in race.gaps.items()},
            rounds=race.rounds,
            samples=race.samples,
            seconds=self._seconds,
            repeats=timer.repeats if timer.clock.name == "device" else None,
        )

    def _check_inputs(self) -> None:
        """If the race changed them, leave the crumb of the config that does so."""
        if not self._inputs.are_changed():
            return
        self._inputs.restore()
        with users_code("candidate"):
            for call in self._calls.values() if not self._inputs.spoiled else ():
                call(1)
                if self._inputs.are_changed():
                    raise changed_inputs("candidate")
        self._crumb.clear()
        raise changed_inputs("control or a config")

    def _warmed_timer(self, settings: Settings) -> Timer:
        assert self._quickest
        timer = self._tracing.enter_context(
            warmed_timer({"candidate": self._quickest[1]}, settings, self._wall)
        )
        if timer.clock.name == "device" and not (settings.repeats or settings.sustain):
            timer = Timer(timer.clock, min(timer.repeats, _MOST_DEVICE_REPEATS), timer.evict)
        readings = timer.sample_each(list(self._calls.values()))
        # By the device clock, a config that does its work elsewhere would win.
        if timer.clock.name == "device" and settings.clock == "auto" and not all(map(is_gpu_work, readings)):
            self.close()
            return self._warmed_timer(settings.model_copy(update={"clock": "wall"}))
        return timer
