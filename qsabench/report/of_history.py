"""A history as a report: a table for each machine, and a list of the steps."""

import math
import re
import statistics
from collections import Counter, defaultdict
from itertools import pairwise

from qsabench.base.counting import ceil_div
from qsabench.report import words
from qsabench.report.model import Chart, Column, Curve, Report, ReportRow, ReportSection
from qsabench.result.history import History, MachineHistory, Step, Track, TrackPoint
from qsabench.result.trial import FAILED
from qsabench.stats.steps import FEW_RESULTS, SMALLEST_STEP_PCT

_COLUMNS = [
    Column("time by commit", "word"),
    Column("latest"),
    Column("speedup", drop_priority=1),
    Column("verdict", "word"),
    Column("at", "word"),
]
_LEGEND = (
    "Times are those of undisturbed calls, with the oldest commit on the left. "
    "| = a step to another level, of at least "
    f"{SMALLEST_STEP_PCT['time']}% in time or {SMALLEST_STEP_PCT['speedup']}% in speedup. "
    "x = a failure. The verdict is on the last step, or on a failure that lasts."
)
_BARS, _MOST_BARS = "▁▂▃▄▅▆▇█", 20
# Bars and charts span at least this factor, so that noise looks flat.
_LEAST_SPAN = 1.2
# The control shares a step if it moves by this part of it.
_SHARED = 0.5


def report_of_history(history: History) -> Report:
    machines = history.machines
    sections = [_section(history, machine) for machine in machines]
    counts = Counter(row.word for section in sections for row in section.rows)
    listed = ", ".join(f"{count:,} {word}" for word, count in counts.most_common())
    conclusion = f"{words.counted(counts.total(), 'trial')}: {listed or 'none'}."
    if any(len(track.points) < FEW_RESULTS for machine in machines for track in machine.tracks):
        conclusion += f" Under {FEW_RESULTS} commits, small steps may not show. `compare` judges two results."
    return Report(
        saved=history.model_dump_json().encode() + b"\n",
        title=f"History of {words.counted(sum(each.results for each in machines), 'result')}",
        hardware=_name(machines[0])
        if len(machines) == 1
        else f"{len(machines)} machines or modes, kept apart",
        sections=sections,
        legend=_LEGEND,
        conclusion=conclusion,
        environment=words.listing(machines[0].environment) if len(machines) == 1 else {},
    )


def _name(machine: MachineHistory) -> str:
    environment = machine.environment
    cores = (environment.cpu or {}).get("cores") or (environment.metal or {}).get("gpu_cores")
    return " · ".join(
        filter(None, (words.hardware(environment, ()), cores and f"{cores} cores", machine.mode))
    )


def _section(history: History, machine: MachineHistory) -> ReportSection:
    is_titled = len(history.machines) > 1
    name = _name(machine) if is_titled else ""
    rows = [_row(track, name, machine.commits, history.fails_now(track)) for track in machine.tracks]
    tracks = sorted(machine.tracks, key=lambda track: not track.steps)
    charts = [_chart(track) for track in tracks if any(point.time_ms for point in track.points)]
    title = f"{name} · {words.counted(machine.results, 'result')}" if is_titled else ""
    return ReportSection(title, "trial", _COLUMNS, rows, charts=charts)


def _row(track: Track, machine: str, commits: list[str], fails_now: bool) -> ReportRow:
    last = track.points[-1]
    word, at = (_direction(track.steps[-1]), track.steps[-1].commit) if track.steps else ("steady", "")
    if last.status != "ok":
        passed = [index for index, point in enumerate(track.points) if point.status != last.status]
        word, at = last.status, track.points[passed[-1] + 1 if passed else 0].name
    remarks = [*map(_in_words, track.steps), last.error]
    if last.commit != commits[-1]:
        remarks.append(f"It last ran at {_short(last.commit)}.")
    return ReportRow(
        id=f"{track.id} on {machine}" if machine else track.id,
        group=track.id.partition("/")[0],
        label=track.id,
        word=word,
        cells={
            "time by commit": _bars(track, commits),
            "latest": words.duration(last.time_ms),
            "speedup": words.speedup(last.speedup, None),
            "verdict": word,
            "at": _short(at),
        },
        values={
            "id": track.id,
            "machine": machine,
            "commits": len(track.points),
            **last.model_dump(),
            "verdict": word,
            "steps": " ".join(step.commit for step in track.steps),
        },
        outcome="failure" if fails_now else "passed",
        message="\n".join(filter(None, remarks)) or None,
        time_ms=last.time_ms,
    )


def _direction(step: Step) -> str:
    if step.found_in == "speedup" and step.speedup:
        return "slower" if step.speedup[1] < step.speedup[0] else "faster"
    return "slower" if step.time_ms[1] > step.time_ms[0] else "faster"


def _in_words(step: Step) -> str:
    before, after = step.time_ms
    text = f"At {_short(step.commit)} its time went from {words.duration(before)} to {words.duration(after)}"
    text += f" ({words.change(100 * (after / before - 1))})"
    control = step.control_ms[1] / step.control_ms[0] if step.control_ms else 1
    if step.found_in == "time" and abs(math.log(control)) > _SHARED * abs(math.log(after / before)):
        change = words.change(100 * (control - 1))
        text += f", and the control's by {change}, so look at shared code or the machine"
    elif step.speedup:
        text += ", and its speedup from {} to {}".format(
            *(words.speedup(each, None) for each in step.speedup)
        )
    if step.changes:
        text += f". Also changed there: {'; '.join(step.changes)}"
    return text + (". Only one result shows it so far." if step.results_since == 1 else ".")


def _bars(track: Track, commits: list[str]) -> str:
    """A commit without the trial is a gap. Where there are many, a bar stands for several of one level."""
    by_commit, stepped = defaultdict(list), {step.commit for step in track.steps}
    for point in track.points:
        by_commit[point.commit].append(point)
    points = [
        point
        for at in commits
        for point in by_commit[at] or [TrackPoint(commit=at, name=at, status="skipped")]
    ]
    logs = [math.log(point.time_ms) for point in points if point.time_ms] or [0.0]
    low, span = min(logs), max(max(logs) - min(logs), math.log(_LEAST_SPAN))
    cuts = {index for index, point in enumerate(points) if point.name in stepped}
    starts = sorted({*range(0, len(points), ceil_div(len(points), _MOST_BARS)), *cuts})
    text = ""
    for start, end in pairwise([*starts, len(points)]):
        times = [point.time_ms for point in points[start:end] if point.time_ms]
        if start in cuts:
            text += "|"
        if any(point.status in FAILED for point in points[start:end]):
            text += "x"
        elif times:
            text += _BARS[round((math.log(statistics.median(times)) - low) / span * (len(_BARS) - 1))]
        else:
            text += " "
    return text[-2 * _MOST_BARS :]


def _chart(track: Track) -> Chart:
    curves, stepped = [], {step.commit for step in track.steps}
    has_control = any(point.control_ms for point in track.points)
    for name, field in (("control", "control_ms"), ("candidate" if has_control else "", "time_ms")):
        if found := {at: ms for at, point in enumerate(track.points) if (ms := getattr(point, field))}:
            curves.append(Curve(name, list(found), list(found.values())))
    names: dict[float, str] = {at: _short(point.name) for at, point in enumerate(track.points)}
    marks = {at: names[at] for at in names if track.points[int(at)].name in stepped}
    quickest = min(curves[-1].ys)
    reach = [quickest / _LEAST_SPAN**0.25, quickest * _LEAST_SPAN**0.75]
    return Chart(track.id, "commit", "ms", curves, marks=marks, x_names=names, y_reach=reach)


def _short(commit: str) -> str:
    return re.sub(r"^([0-9a-f]{7})[0-9a-f]{5,}(\+?(?:#\d+)?)$", r"\1\2", commit)
