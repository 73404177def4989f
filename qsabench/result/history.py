"""Each trial over many results, and where it stepped."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pydantic import BaseModel

from qsabench.result.alone import is_alone
from qsabench.result.sameness import device_of, environment_changes
from qsabench.result.schema import Environment, Result
from qsabench.result.settings import Settings
from qsabench.result.trial import FAILED, Status, Trial
from qsabench.stats.steps import FEW_RESULTS, SMALLEST_STEP_PCT, find_steps, noise_of, slow_spells

FORMAT = "qsabench-history/1"
# A stray result beside a step can misplace it by so many commits.
_NEAR = 2


@dataclass(frozen=True)
class PastTrial:
    """What a history needs of a trial in one result. One without a candidate has only `time_ms`."""

    status: Status
    clock: str
    input_hash: str | None
    time_ms: float | None = None
    control_ms: float | None = None
    speedup: float | None = None
    error: str | None = None

    @classmethod
    def of(cls, trial: Trial) -> "PastTrial":
        # Which of a GPU's two clocks decides can change from run to run.
        queued = trial.by_clock.get("queued") if "device" in trial.by_clock else None
        found = cls(trial.status, "queued" if queued else trial.clock, trial.input_hash, error=trial.error)
        if trial.status != "ok" or not (trial.control and trial.candidate):
            return found
        control_ms, time_ms = (
            (queued.control_ms, queued.candidate_ms)
            if queued
            else (
                quiet_ms(arm.samples_ms or [arm.median_ms or 0]) for arm in (trial.control, trial.candidate)
            )
        )
        if is_alone(trial):
            return replace(found, time_ms=(control_ms + time_ms) / 2)
        return replace(found, time_ms=time_ms, control_ms=control_ms, speedup=(queued or trial).speedup)


def quiet_ms(samples: Sequence[float]) -> float:
    """The time that one sample in fifty beats. A busy machine moves it far less than the median."""
    return sorted(samples)[len(samples) // 50]


@dataclass(frozen=True)
class PastRun:
    """One result, without its samples. `name` is its commit, with + after edits, or else its file."""

    name: str
    head: Result
    figures: dict[str, PastTrial]


_Run = tuple[PastRun, PastTrial]


class TrackPoint(BaseModel):
    """A trial at one commit. The figures are medians, if it was measured more than once.

    A commit has a further point, with a `name` that ends in a number, for each edit or new environment.
    """

    commit: str
    name: str
    status: Status
    error: str | None = None
    time_ms: float | None = None
    control_ms: float | None = None
    speedup: float | None = None


class Step(BaseModel):
    """A change of level at the point named `commit`. The pairs are the medians before and after.

    `found_in` is the series that stepped. `changes` lists what else differs from the point before.
    """

    commit: str
    found_in: str
    time_ms: tuple[float, float]
    control_ms: tuple[float, float] | None
    speedup: tuple[float, float] | None
    results_since: int
    changes: list[str]


class Track(BaseModel):
    """One trial on one machine."""

    id: str
    points: list[TrackPoint]
    steps: list[Step]


class MachineHistory(BaseModel):
    """The results of one device and way of measuring. `environment` is that of the latest."""

    environment: Environment
    mode: str
    results: int
    commits: list[str]
    tracks: list[Track]


class History(BaseModel):
    format: str = FORMAT
    latest_commit: str
    machines: list[MachineHistory]

    def fails_now(self, track: Track) -> bool:
        return track.points[-1].commit == self.latest_commit and track.points[-1].status in FAILED


def history_of(entries: Sequence[PastRun]) -> History:
    """The history of each machine, from `entries` that are oldest first."""
    by_machine = defaultdict(list)
    for entry in entries:
        environment = entry.head.environment
        by_machine[device_of(environment), str((environment.cpu or {}).get("cores")), _mode(entry)].append(
            entry
        )
    return History(latest_commit=entries[-1].name, machines=list(map(_machine, by_machine.values())))


def _mode(entry: PastRun) -> str:
    settings = entry.head.settings or Settings()
    modes = {
        "--cache cold": settings.cache == "cold",
        "--sustain": settings.sustain,
        "--one-core": settings.one_core,
    }
    return " ".join(flag for flag, is_set in modes.items() if is_set)


def _machine(entries: list[PastRun]) -> MachineHistory:
    seen: dict[str, list[_Run]] = defaultdict(list)
    for entry in entries:
        for identifier, figure in entry.figures.items():
            seen[identifier].append((entry, figure))
    return MachineHistory(
        environment=entries[-1].head.environment,
        mode=_mode(entries[-1]),
        results=len(entries),
        commits=list(dict.fromkeys(each.name for each in entries)),
        tracks=[track for identifier, found in seen.items() for track in _tracks(identifier, found)],
    )


def _tracks(identifier: str, seen: list[_Run]) -> Iterator[Track]:
    """A trial's track by each of its clocks, since clocks time different things."""
    clocks = list(dict.fromkeys(figure.clock for _, figure in seen if figure.time_ms)) or [""]
    for clock in clocks:
        by_name = _repeats([each for each in seen if each[1].clock == clock or not each[1].time_ms])
        points = [_point(name, runs) for name, runs in by_name.items()]
        timed = [point for point in points if point.time_ms]
        steps = _steps(timed, [by_name[point.name][-1] for point in timed])
        name = identifier if len(clocks) == 1 else f"{identifier} ({clock} clock)"
        yield Track(id=name, points=points, steps=steps)


def _repeats(runs: list[_Run]) -> dict[str, list[_Run]]:
    """The runs of each point, by its name. Those with edits may all be of different code."""
    by_commit: dict[str, list[list[_Run]]] = defaultdict(list)
    for run in runs:
        groups, head = by_commit[run[0].name], run[0].head
        is_edited = (head.environment.git or {}).get("dirty")
        if (
            not groups
            or is_edited
            or environment_changes(groups[-1][-1][0].head.environment, head.environment)
        ):
            groups.append([])
        groups[-1].append(run)
    return {
        f"{commit}#{number}" if number > 1 else commit: group
        for commit, groups in by_commit.items()
        for number, group in enumerate(groups, 1)
    }


def _point(name: str, runs: list[_Run]) -> TrackPoint:
    """The medians of runs that repeat each other. Any failure among them stands."""
    commit, figures = runs[0][0].name, [figure for _, figure in runs]
    if failed := [each for each in figures if each.status in FAILED]:
        return TrackPoint(commit=commit, name=name, status=failed[0].status, error=failed[0].error)
    medians = {field: _median(figures, field) for field in ("time_ms", "control_ms", "speedup")}
    return TrackPoint(commit=commit, name=name, status="ok" if medians["time_ms"] else "skipped", **medians)


def _median(records: Sequence[PastTrial | TrackPoint], name: str) -> float | None:
    values = [value for each in records if (value := getattr(each, name))]
    return statistics.median(values) if values else None


def _steps(points: list[TrackPoint], runs: list[_Run]) -> list[Step]:
    """A trial's steps, in its speedup, which cancels drift, or in its time, which shows what slows both.

    The steadier of the two is searched first, and the other adds the steps that are not near those.
    """
    series = {"time": [point.time_ms or 0 for point in points]}
    if len(points) > 1 and all(point.speedup for point in points):
        spells = slow_spells([point.control_ms or 1 for point in points])
        series = {
            "speedup": [1 / (point.speedup or 1) for point in points],
            "time": [ms / spell for ms, spell in zip(series["time"], spells, strict=True)],
        }
        series = dict(sorted(series.items(), key=lambda each: noise_of(each[1])))
    found = {name: find_steps(costs, SMALLEST_STEP_PCT[name]) for name, costs in series.items()}
    if "speedup" in found and len(points) >= FEW_RESULTS and not _changes(*runs[-2:]):
        # A busy machine slows both sides as well, so that takes a second result to confirm it.
        found["time"] = [at for at in found["time"] if at < len(points) - 1]
    found_in: dict[int, str] = {}
    for name, steps in found.items():
        found_in |= {at: name for at in steps if all(abs(at - each) > _NEAR for each in found_in)}
    cuts = [0, *sorted(found_in), len(points)]

    def levels(name: str, start: int, cut: int, end: int) -> tuple[float, float] | None:
        before, after = _median(points[start:cut], name), _median(points[cut:end], name)
        return (before, after) if before and after else None

    return [
        Step(
            commit=points[cut].name,
            found_in=found_in[cut],
            **{name: levels(name, start, cut, end) for name in ("time_ms", "control_ms", "speedup")},
            results_since=len(points) - cut,
            changes=_changes(runs[cut - 1], runs[cut]),
        )
        for start, cut, end in zip(cuts, cuts[1:], cuts[2:], strict=False)
    ]


def _changes(before: _Run, after: _Run) -> list[str]:
    found = list(map(str, environment_changes(before[0].head.environment, after[0].head.environment)))
    return found if before[1].input_hash == after[1].input_hash else [*found, "its inputs"]
