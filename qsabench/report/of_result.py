"""A result as a report."""

import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from qsabench.report import words
from qsabench.report.by_size import size_charts
from qsabench.report.model import (
    VERDICT_COLUMNS,
    Column,
    Outcome,
    Report,
    ReportRow,
    ReportSection,
    warnings_once,
)
from qsabench.report.of_kernels import kernel_listings
from qsabench.report.peaks import PEAK_COLUMN, peak_legend, with_shares
from qsabench.report.text import one_line
from qsabench.result.alone import is_alone, solo_timing
from qsabench.result.deciding import is_host_bound
from qsabench.result.derive import stored_estimate
from qsabench.result.ids import bracketed, label
from qsabench.result.schema import Peaks, Result
from qsabench.result.trial import SIDES, Trial
from qsabench.result.warnings import listed
from qsabench.stats.verdict import log_threshold

RATES = ("TFLOP/s", "GFLOP/s", "GB/s")
# Columns that only some trials fill, and their legends.
_ACCURACY = {
    "ref error": "the control's and then the candidate's, against the reference",
    "KL": "mean divergence of the logits, in nats",
    "top-1": "rows whose top choices agree",
    "memory": "the most in use, weights included",
}
_ERROR = {"error": "relative RMSE against the control"}
_CLOCKS = {
    "other clock": "the speedup by the clock that does not decide",
    "host": "the sides that are bound by launching their work, not by the GPU",
}
_CLOCK_COLUMNS = [Column("other clock"), Column("host", "word")]
_SPEEDUP = [
    PEAK_COLUMN,
    Column("speedup"),
    *VERDICT_COLUMNS,
    *_CLOCK_COLUMNS,
    Column("error"),
    *map(Column, _ACCURACY),
]
_TIMES = [Column("control"), Column("candidate")]
_COLUMNS = [*_TIMES, *(Column(r, drop_priority=2) for r in RATES), *_SPEEDUP]
_ALONE_COLUMNS = [
    Column("time"),
    *map(Column, RATES),
    PEAK_COLUMN,
    Column("memory"),
    Column("status", "word"),
]
_SWEEP_COLUMNS = [Column("rank", "word"), Column("time", drop_priority=1), *map(Column, RATES), *_SPEEDUP]
_OUTCOMES: dict[str, Outcome] = {"ok": "passed", "error": "error", "skipped": "skipped"}
_CSV_FIELDS = (
    "status", "verdict", "speedup", "reduction_pct", "max_abs", "relative_rmse", "equal_fraction", "clock",
)  # fmt: skip
_MOST_IMPLEMENTATIONS = 4
_MOST_BLOCKS = 1_000_000
_HOUR_S = 3600


def report_of_result(result: Result, by_group: bool = True) -> Report:
    """Without `by_group`, the trials share one table."""
    trials, timed = result.trials, [trial for trial in result.trials if trial.status == "ok"]
    tables = (
        _sections(trials, result.threshold, result.peaks)
        if by_group
        else [_table("", trials, attrgetter("id"))]
    )
    sections, paired = with_shares(tables, result.peaks), [each for each in timed if not is_alone(each)]
    legend = (
        f"speedup = control / candidate, with its 95% interval; within {result.threshold:g}% is the same."
    )
    if timed and not paired:
        legend = "time = the median of one call, with its 95% interval."
    if any(_medians_disagree(trial, result.threshold) for trial in paired):
        legend += " The times are plain medians: where they disagree with the speedup, trust the speedup."
    if any(row.cells["rank"] for section in sections for row in section.rows):
        legend += " * = tied with the best."
    for title, meaning in (_ERROR | _CLOCKS | _ACCURACY).items():
        if any(row.cells.get(title) for section in sections for row in section.rows):
            legend += f" {title} = {meaning}."
    unfinished = "This run is incomplete. The same command with --resume finishes it."
    settings = result.settings.model_dump(exclude_none=True) if result.settings else {}
    facts = {"command": shlex.join(result.command), "created": result.created, "scope": result.scope}
    facts |= {f"settings.{key}": value for key, value in settings.items()}
    return Report(
        saved=result,
        title=result.selection.target
        or ", ".join(dict.fromkeys(trial.group for trial in trials))
        or "No trials",
        hardware=words.hardware(result.environment, (name for trial in timed for name in _clocks_of(trial))),
        notes=_notes(result, timed),
        sections=sections,
        legend=legend + peak_legend(sections, result.peaks),
        conclusion=words.tally(map(_word, trials)) + _advice_on_inconclusive(result),
        warnings=warnings_once(result.warnings, {trial.id: trial.warnings for trial in trials}),
        environment={key: str(value) for key, value in facts.items() if value not in (None, "")}
        | words.listing(result.environment),
        threshold=result.threshold,
        listings=kernel_listings(trials),
        ratio_label="speedup: control / candidate",
        series_labels=("sample, in run order", "ms"),
        failure=None if result.complete else unfinished,
    )


def _medians_disagree(trial: Trial, threshold: float) -> bool:
    found, (control, candidate) = stored_estimate(trial), map(trial.median_ms, SIDES)
    if not (found and control and candidate):
        return False
    room = log_threshold(threshold)
    return not found.low - room <= math.log(control / candidate) <= found.high + room


def _notes(result: Result, timed: list[Trial]) -> list[str]:
    inputs, notes = result.inputs, []
    if inputs.capture and not result.activation_ranges:
        notes.append(f"No activations were read from the capture {inputs.capture}.")
    elif inputs.capture:
        whose = f" of {', '.join(inputs.used_by)}" if inputs.used_by else ""
        model = f" of {inputs.model}" if inputs.model else ""
        origin = f"{inputs.origin} " if inputs.origin else ""
        notes.append(f"Inputs{whose}: {inputs.capture}, {origin}activations{model}.")
    notes += inputs.notes
    if result.selection.params:
        settings = (f"{key}={_as_flag_value(value)}" for key, value in result.selection.params.items())
        notes.append(f"Set: {', '.join(settings)}.")
    if result.settings and result.settings.cache == "cold":
        notes.append("Caches were emptied of each call's inputs before it.")
    if result.settings and result.settings.sustain:
        notes.append(f"Each sample is the second half of a {result.settings.sustain:g} s slot of calls.")
    if result.shard:
        notes.append(f"Shard {result.shard[0]} of {result.shard[1]}.")
    for title, field in (("Control", "control_implementation"), ("Candidates", "implementation")):
        having = timed if title == "Control" else [trial for trial in timed if not is_alone(trial)]
        names = [name for name in dict.fromkeys(getattr(trial, field) for trial in having) if name]
        if 0 < len(names) <= _MOST_IMPLEMENTATIONS:
            notes.append(f"{title}: {'; '.join(names)}.")
    if prepared := dict.fromkeys(name for trial in timed for name in trial.inputs_prepared):
        notes.append(f"Taken to be prepared beforehand, since a candidate ignores it: {listed(prepared)}.")
    return notes + _on_the_controls_own_code(timed, len(result.trials))


def _on_the_controls_own_code(timed: list[Trial], trials: int) -> list[str]:
    """Rows of `same` would otherwise read as a kernel that gains nothing."""
    own = [trial for trial in timed if trial.same_as_control and not is_alone(trial)]
    if not own:
        return []
    if len(own) == trials:
        return ["Every candidate runs the control's own code, so expect no gain."]
    # A variant stands for its trials only if it is true of them all.
    others = {trial.variant for trial in timed if not trial.same_as_control}
    names = list(dict.fromkeys(trial.id if trial.variant in others else trial.variant for trial in own))
    return [f"These run the control's own code, so expect no gain: {listed(names)}."]


def _advice_on_inconclusive(result: Result) -> str:
    undecided = (each for each in result.trials if _word(each) == "inconclusive")
    slowest = max(undecided, key=lambda each: each.seconds_to_decide or 0, default=None)
    if slowest is None or not slowest.seconds_to_decide:
        return ""
    seconds, settings = slowest.seconds_to_decide, result.settings
    if seconds <= (slowest.sampling_seconds or 0):
        return " The inconclusive lie on the threshold itself, which another --threshold would settle."
    if seconds > _HOUR_S:
        return " Deciding the inconclusive may take over an hour a trial, and less with a wider --threshold."
    # More budget changes nothing for a trial that stopped at a fixed count, or on its interval's width.
    if settings and (settings.blocks or seconds <= settings.budget) and slowest.sampling_seconds:
        blocks = math.ceil(min(slowest.blocks * seconds / slowest.sampling_seconds, _MOST_BLOCKS))
        return f" Deciding the inconclusive may take --blocks {blocks} ({math.ceil(seconds)} s a trial)."
    return f" Deciding the inconclusive may take --budget {math.ceil(seconds)} (seconds a trial)."


def _as_flag_value(value: Any) -> str:
    return f"[{','.join(map(_as_flag_value, value))}]" if isinstance(value, list) else label(value)


def _sections(trials: Sequence[Trial], threshold: float, peaks: Peaks | None) -> list[ReportSection]:
    """One table for each group. A case whose candidates have parameters (a sweep) gets a ranked table."""
    sweeps = {trial.case for trial in trials if trial.candidate_params}
    members = defaultdict(list)
    for trial in trials:
        members[(trial.case, True) if trial.case in sweeps else (trial.group, False)].append(trial)
    sections = []
    for (name, is_sweep), each in members.items():
        if is_sweep:
            sections.append(_sweep(name, each, threshold))
        else:
            # A title can hold the parameters that all of its rows share.
            is_titled = len(members) > 1
            if is_titled and len({trial.case for trial in each}) == 1:
                sections.append(_table(each[0].case, each, lambda trial: trial.variant))
            else:
                table = _table(name if is_titled else "", each, _with_params)
                sections.append(replace(table, charts=size_charts(each, peaks)))
    if len(sections) > 1 and len(sections) == len(trials) and all(map(is_alone, trials)):
        return [_table("", trials, attrgetter("id"))]
    return sections


def _table(title: str, trials: Sequence[Trial], name_of: Callable[[Trial], str]) -> ReportSection:
    unit = _rate_unit(trials)
    if trials and all(map(is_alone, trials)):
        rows = [_row(trial, trial.case, unit) for trial in trials]
        return ReportSection(title, "benchmark", _with_items(_ALONE_COLUMNS, trials), rows)
    rows = [_row(trial, name_of(trial), unit) for trial in trials]
    return ReportSection(title, "variant", _with_items(_COLUMNS, trials), rows)


def _with_params(trial: Trial) -> str:
    return trial.variant + bracketed(trial.params)


def _word(trial: Trial) -> str:
    """The verdict on a control against itself is about the machine, so it is not shown."""
    return trial.status if is_alone(trial) else trial.verdict or trial.status


def _sweep(case: str, trials: list[Trial], threshold: float) -> ReportSection:
    """Rank by speedup, not by time: each candidate was paired with the control, which cancels drift."""
    trials = sorted(trials, key=lambda trial: -(trial.speedup or 0))
    keys = list(dict.fromkeys(key for trial in trials for key in trial.candidate_params))
    unit, best, rows = _rate_unit(trials), stored_estimate(trials[0]), []
    for place, trial in enumerate(trials, 1):
        rank = ""
        if best and (found := stored_estimate(trial)):
            margin = max(math.hypot(best.half_width, found.half_width), log_threshold(threshold))
            rank = f"{place}{'*' * (best.log_speedup - found.log_speedup <= margin)}"
        name = " ".join([trial.variant, *(label(trial.params[key]) for key in keys if key in trial.params)])
        rows.append(_row(trial, name, unit, rank))
    if controls := [ms for trial in trials if (ms := trial.median_ms("control"))]:
        ms = statistics.median(controls)
        rate = _rate(trials[0], ms, unit)
        case += f": the control takes {words.duration(ms)}" + (
            f" ({words.figure(rate)} {unit})" if rate else ""
        )
    return ReportSection(case, " ".join(["variant", *keys]), _with_items(_SWEEP_COLUMNS, trials), rows)


def _with_items(columns: list[Column], trials: Sequence[Trial]) -> list[Column]:
    """With a column for each unit of `items`, before the speedup. The times then may give way to it."""
    if any(trial.items for trial in trials):
        columns = [replace(each, drop_priority=2) if each in _TIMES else each for each in columns]
    at, titles = columns.index(PEAK_COLUMN) + 1, dict.fromkeys(map(_items_title, trials))
    return [*columns[:at], *(Column(title) for title in titles if title not in RATES), *columns[at:]]


def _items_title(trial: Trial) -> str:
    return f"{one_line(trial.item_unit or '')}/s"


def _clocks_of(trial: Trial) -> set[str]:
    """Those that had a say in the verdict."""
    return {"queued", "device"} if {"queued", "device"} <= trial.by_clock.keys() else {trial.clock}


def _other_clock(trial: Trial) -> str:
    """Shown where the queue overruled the device clock, or a side is bound by the host."""
    if len(_clocks_of(trial)) == 1 or (trial.clock == "device" and not _host_bound(trial)):
        return ""
    (other,) = _clocks_of(trial) - {trial.clock}
    return f"{words.figure(trial.by_clock[other].speedup)}x {other}"


def _host_bound(trial: Trial) -> str:
    if len(_clocks_of(trial)) == 1:
        return ""
    queued, device = trial.by_clock["queued"], trial.by_clock["device"]
    bound = [
        each for each in SIDES if is_host_bound(getattr(queued, f"{each}_ms"), getattr(device, f"{each}_ms"))
    ]
    return "both" if len(bound) == len(SIDES) else "".join(bound)


def _rate_unit(trials: Sequence[Trial]) -> str:
    if any(trial.flops for trial in trials):
        fastest = max(_rate(trial, trial.median_ms("candidate"), "TFLOP/s") or 0 for trial in trials)
        return "TFLOP/s" if fastest >= 0.1 or any(trial.candidate_params for trial in trials) else "GFLOP/s"
    return "GB/s"


def _rate(trial: Trial, ms: float | None, unit: str) -> float | None:
    amount = trial.bytes if unit == "GB/s" else trial.flops
    return amount / ms / (1e9 if unit == "TFLOP/s" else 1e6) if amount and ms else None


def _row(trial: Trial, name: str, unit: str, rank: str = "") -> ReportRow:
    control_ms, candidate_ms = (trial.median_ms(side) for side in SIDES)
    word, rate = _word(trial), _rate(trial, candidate_ms, unit)
    low, high = trial.speedup_ci or (None, None)
    from_truth = [arm.reference_error if arm else None for arm in (trial.control, trial.candidate)]
    items = [arm.items_per_s if arm else None for arm in (trial.control, trial.candidate)]
    peaks = [arm and arm.weight_bytes and arm.peak_memory_bytes for arm in (trial.control, trial.candidate)]
    values = {
        "id": trial.id,
        "group": trial.group,
        "variant": trial.variant,
        "params": bracketed(trial.params)[1:-1],
        **{field: getattr(trial, field) for field in _CSV_FIELDS},
        "speedup_low": low,
        "speedup_high": high,
        "control_ms": control_ms,
        "candidate_ms": candidate_ms,
        "tflop_per_s": _rate(trial, candidate_ms, "TFLOP/s"),
        "gb_per_s": _rate(trial, candidate_ms, "GB/s"),
        **{field: getattr(trial, field) for field in ("blocks", "implementation", "error")},
        "warnings": " ".join(each.code for each in trial.warnings),
        **{f"{side}_reference_error": error for side, error in zip(SIDES, from_truth, strict=True)},
        "kl": trial.kl,
        "top1": trial.top1,
        **{f"{name}_speedup": getattr(trial, f"{name}_speedup") for name in ("wall", "queued", "device")},
        **{f"{side}_items_per_s": rate for side, rate in zip(SIDES, items, strict=True)},
        **{
            f"{side}_peak_memory_bytes": getattr(getattr(trial, side), "peak_memory_bytes", None)
            for side in SIDES
        },
    }
    row = ReportRow(
        id=trial.id,
        group=trial.group,
        label=name,
        word=word,
        cells={
            "rank": rank,
            "control": words.duration(control_ms),
            "candidate": words.duration(candidate_ms),
            "time": words.duration(candidate_ms),
            unit: words.figure(rate) if rate else "",
            "speedup": words.speedup(trial.speedup, trial.speedup_ci),
            "verdict": word,
            "status": word if is_alone(trial) else "",
            "other clock": _other_clock(trial),
            "host": _host_bound(trial),
            **(
                {_items_title(trial): " → ".join(words.figure(each) for each in items if each)}
                if trial.items
                else {}
            ),
            "error": words.error(trial.relative_rmse, trial.equal_fraction) if trial.top1 is None else "",
            "ref error": " → ".join(map(words.small, from_truth)) if from_truth != [None, None] else "",
            "KL": "" if trial.top1 is None else words.small(trial.kl),
            "top-1": words.share(trial.top1),
            "memory": words.sizes([each for each in peaks if each]),
        },
        values=values,
        outcome=_OUTCOMES.get(trial.status, "failure"),
        message=trial.error,
        detail=trial.error_detail,
        ratio=trial.speedup,
        interval=trial.speedup_ci,
        time_ms=candidate_ms,
        coordinates={"variant": trial.variant, **{key: label(value) for key, value in trial.params.items()}},
        series=_series(trial),
    )
    return _as_times_only(row, trial, unit)


def _as_times_only(row: ReportRow, trial: Trial, unit: str) -> ReportRow:
    """A row without a candidate has nothing to compare. Its time is from the samples of both arms."""
    if not (alone := solo_timing(trial)):
        return row
    ms, rate = alone.median_ms, _rate(trial, alone.median_ms, unit)
    cells = {
        **dict.fromkeys(("candidate", "speedup", "error", "other clock", "ref error", "KL", "top-1"), ""),
        "control": words.duration(ms),
        "time": words.time(ms, alone.median_ci),
        unit: words.figure(rate) if rate else "",
        "memory": row.cells["memory"].rpartition(" → ")[2],
    }
    if alone.gb_per_s:
        cells["GB/s"] = words.figure(alone.gb_per_s)
    if trial.items:
        cells[_items_title(trial)] = words.figure(1e3 * trial.items / ms)
    return replace(
        row,
        cells={**row.cells, **cells},
        values={**row.values, "tflop_per_s": alone.tflop_per_s, "gb_per_s": alone.gb_per_s},
        ratio=None,
        interval=None,
        series={"": (range(len(alone.samples_ms)), alone.samples_ms)},
    )


def _series(trial: Trial) -> dict[str, tuple[Sequence[int], Sequence[float]]]:
    series: dict[str, tuple[Sequence[int], Sequence[float]]] = {}
    for side, arm in zip(SIDES, (trial.control, trial.candidate), strict=True):
        if arm and arm.samples_ms:
            places = [place for place, each in enumerate(trial.order) if each == side]
            fits = len(places) == len(arm.samples_ms)
            series[side] = (places if fits else range(len(arm.samples_ms)), arm.samples_ms)
    return series
