"""A result whose trials have a `quality`, as a report of speed against error."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from qsabench.report import words
from qsabench.report.model import Column, Report, ReportRow, ReportSection
from qsabench.report.quality_charts import charts_of
from qsabench.result.ids import bracketed
from qsabench.result.quality import FLOOR_MARGIN, Likeness, Quality, quality_of
from qsabench.result.schema import Result
from qsabench.result.trial import Trial
from qsabench.stats.verdict import log_threshold

_COLUMNS = [
    Column("speedup"),
    Column("95% interval", drop_priority=1),
    Column("verdict", "word"),
    Column("tok/s", drop_priority=3),
    Column("error"),
    Column("PSNR"),
    Column("KL"),
    Column("top-1"),
    Column("floor"),
    Column("memory"),
    Column("best", "word"),
]
_LEGENDS = {
    "speedup": "control / candidate",
    "error": "the result's relative RMSE against the control, for the worst seed",
    "KL": "mean divergence of the logits, in nats, for the worst seed",
    "top-1": "rows whose top choices agree",
    "floor": f"the error over what rounding alone does, at the worst step; within is up to {FLOOR_MARGIN}x",
    "memory": "the most in use, weights included",
    "best": "no other setting beats it on both speed and error",
}
_MOST_MODULES, _MOST_SENTENCES = 10, 8


def qualities_of(result: Result) -> dict[str, Quality]:
    return {trial.id: quality for trial in result.trials if (quality := quality_of(trial))}


def setting_name(trial: Trial) -> str:
    return trial.variant + bracketed({key: trial.params.get(key) for key in trial.candidate_params})


def unbeaten(trials: Sequence[Trial], qualities: Mapping[str, Quality], threshold: float) -> set[str]:
    """The ids of the timed trials that no other one beats. Speeds within the threshold count as equal."""
    timed = [each for each in trials if each.speedup and each.id in qualities]

    def beats(one: Trial, other: Trial) -> bool:
        gain, same = math.log((one.speedup or 1) / (other.speedup or 1)), log_threshold(threshold)
        saved = qualities[other.id].loss - qualities[one.id].loss
        return gain >= -same and saved >= 0 and (gain > same or saved > 0)

    return {trial.id for trial in timed if not any(beats(other, trial) for other in timed)}


def report_of_quality(as_run: Report, result: Result) -> Report:
    """`as_run` is the ordinary report of `result`."""
    qualities, rows, cases = qualities_of(result), {row.id: row for row in as_run.rows()}, defaultdict(list)
    for trial in result.trials:
        cases[trial.case].append(trial)
    sections, arrays, modules, sentences = [], [], [], []
    for case, trials in cases.items():
        best = unbeaten(trials, qualities, result.threshold) if len(trials) > 1 else set()
        shown = [_row(rows[each.id], each, qualities.get(each.id), each.id in best) for each in trials]
        own = {setting_name(each): qualities[each.id] for each in trials if each.id in qualities}
        charts = charts_of(own, {setting_name(each): each.speedup for each in trials})
        sections.append(
            ReportSection(_title(case, trials, qualities), "setting", _COLUMNS, shown, charts=charts)
        )
        for trial in trials:
            if quality := qualities.get(trial.id):
                name = setting_name(trial) if len(cases) == 1 else trial.id
                arrays += _of_arrays(name, quality)
                modules += _of_modules(name, quality)
                sentences.append(f"{name} is {quality.against_floor}.")
    used = {
        title for section in sections for row in section.rows for title, cell in row.cells.items() if cell
    }
    return replace(
        as_run,
        sections=sections,
        listings=[*_by_array(arrays), *modules, *as_run.listings],
        notes=[*(note for note in as_run.notes if not note.startswith("Set: ")), *_model(result)],
        legend=" ".join(f"{title} = {meaning}." for title, meaning in _LEGENDS.items() if title in used),
        conclusion=" ".join([as_run.conclusion, *(sentences if len(sentences) <= _MOST_SENTENCES else ())]),
    )


def _model(result: Result) -> list[str]:
    given = {key: result.selection.params.get(key) for key in ("model", "loop", "text")}
    return [" ".join(f"{key.capitalize()}: {value}." for key, value in given.items() if value)]


def _title(case: str, trials: Sequence[Trial], qualities: Mapping[str, Quality]) -> str:
    parts = []
    if times := [ms for trial in trials if (ms := trial.median_ms("control"))]:
        peaks = [trial.control.peak_memory_bytes or 0 for trial in trials if trial.control]
        memory = f" and {words.sizes([max(peaks)])}" if any(peaks) else ""
        parts.append(f"the control takes {words.duration(statistics.median(times))}{memory}")
    if quality := next((qualities[trial.id] for trial in trials if trial.id in qualities), None):
        parts.append(words.counted(quality.seeds, "seed"))
        if floor := quality.floor:
            cells = _figures(floor)
            found = f"KL {cells['KL']}" if floor.kl is not None else f"an error of {cells['error']}"
            parts.append(
                f"rounding alone gives {found}" + (f" ({cells['PSNR']})" if cells.get("PSNR") else "")
            )
    return f"{case}: {'; '.join(parts)}" if parts else case


def _figures(found: Likeness) -> dict[str, str]:
    if found.kl is not None:
        return {"error": "", "KL": words.small(found.kl), "top-1": words.share(found.top1)}
    psnr = "" if found.psnr_db is None else f"{found.psnr_db:.1f} dB"
    return {"error": words.small(found.relative_rmse), "PSNR": psnr}


def _row(as_run: ReportRow, trial: Trial, quality: Quality | None, is_best: bool) -> ReportRow:
    cells = {**as_run.cells, "best": "*" if is_best else ""}
    cells["speedup"] = f"{words.figure(trial.speedup)}x" if trial.speedup else ""
    cells["95% interval"] = " to ".join(map(words.figure, trial.speedup_ci or ()))
    peak = trial.candidate.peak_memory_bytes if trial.candidate else None
    cells["memory"] = words.sizes([peak] if peak else [])
    if quality:
        cells |= _figures(quality)
        times = "beyond" if quality.times_floor is None else f"{words.figure(quality.times_floor)}x"
        cells["floor"] = "within" if quality.within_floor else times
    names = ("psnr_db", "cosine", "times_floor", "within_floor")
    values = {**as_run.values, **{name: getattr(quality, name, None) for name in names}, "best": is_best}
    return replace(as_run, label=setting_name(trial), cells=cells, values=values, coordinates={})


def _listed(label: str, cells: Mapping[str, str]) -> ReportRow:
    return ReportRow(id=label, group="", label=label, word="", cells=cells, values={})


def _by_array(rows: list[ReportRow]) -> list[ReportSection]:
    columns = [Column(title) for title in ("step", "mean error", "rounding alone", "PSNR")]
    return [ReportSection("Each array, at its last step", "array", columns, rows)] if rows else []


def _of_arrays(name: str, quality: Quality) -> list[ReportRow]:
    if len(quality.by_array) < 2:
        return []
    rows = []
    for path, each in quality.by_array.items():
        step = max((at for at, error in enumerate(each.by_step) if error is not None), default=0)
        error, floor = ((curve[step:] or [None])[0] for curve in (each.by_step, each.floor_by_step))
        cells = {
            "step": str(step + 1),
            "mean error": words.small(error or 0.0),
            "rounding alone": words.small(floor or 0.0),
        }
        rows.append(_listed(f"{name} {path}", _figures(each) | cells))
    return rows


def _of_modules(name: str, quality: Quality) -> list[ReportSection]:
    if not (effects := quality.by_module):
        return []
    error, rows = "error" if quality.kl is None else "KL", []
    for each in effects[:_MOST_MODULES]:
        saved = "" if each.saved_ms is None else f"{words.figure(each.saved_ms)} ms"
        spared = "spared" if each.path in (quality.spared or ()) else ""
        rows.append(_listed(each.path, {error: words.small(each.error), "time saved": saved, "": spared}))
    columns = [Column(error), Column("time saved"), *([Column("", "word")] if quality.spared else [])]
    count = f"the worst {len(rows)} of {len(effects):,}" if len(effects) > len(rows) else "all"
    title = f"{name}: {count} patched modules, each alone, with the time of all its calls"
    return [ReportSection(title, "module", columns, rows)]
