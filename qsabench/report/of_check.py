"""The result of `check` as a report: what was checked, what was refused, and each counterexample."""

from dataclasses import replace

from qsabench.report import words
from qsabench.report.model import Column, Report, ReportRow
from qsabench.result.schema import Result
from qsabench.result.trial import GivenArray, Trial

_COLUMNS = [Column("inputs"), Column("other sizes"), Column("refused"), Column("verdict", "word")]
_LEGEND = (
    "inputs = values and layouts checked at the given size. other sizes = builds with other parameters "
    "or seeds."
)
_REFUSED = " refused = those of either kind on which the candidate raised, which is no failure."
_KEPT_VALUES = ("id", "group", "variant", "params", "status", "max_abs", "relative_rmse", "error", "warnings")
_MOST_REFUSED = 12
_MOST_ARRAYS = 4


def report_of_check(as_run: Report, result: Result) -> Report:
    """`as_run` is the ordinary report of `result`."""
    trials = {trial.id: trial for trial in result.trials}
    sections = [
        replace(section, columns=_COLUMNS, rows=[_row(row, trials[row.id]) for row in section.rows])
        for section in as_run.sections
    ]
    conclusion = f"{as_run.conclusion} Nothing was timed."
    if any(trial.status == "ok" and not trial.sizes_checked for trial in result.trials):
        conclusion += " Other sizes need whole-number parameters, and enough --budget."
    hardware = words.hardware(result.environment, clocks=())
    legend = _LEGEND + (_REFUSED if any(trial.inputs_refused for trial in result.trials) else "")
    return replace(as_run, hardware=hardware, sections=sections, legend=legend, conclusion=conclusion)


def _row(as_run: ReportRow, trial: Trial) -> ReportRow:
    example = trial.counterexample
    counts = {
        name: len(getattr(trial, name)) for name in ("inputs_checked", "sizes_checked", "inputs_refused")
    }
    cells = {
        "inputs": str(counts["inputs_checked"] or ""),
        "other sizes": str(counts["sizes_checked"]) if trial.status == "ok" else "",
        "refused": str(counts["inputs_refused"] or ""),
        "verdict": trial.status,
    }
    found = {name: getattr(example, name, None) for name in ("input", "command")}
    detail = [trial.error_detail, *map(_in_words, example.arrays[:_MOST_ARRAYS] if example else [])]
    return replace(
        as_run,
        cells=cells,
        values={name: as_run.values[name] for name in _KEPT_VALUES} | counts | found,
        message=trial.error or _remark(trial),
        detail="\n".join(filter(None, detail)) or None,
        command=found["command"],
    )


def _remark(trial: Trial) -> str | None:
    """What a trial that passed has left unchecked."""
    sentences = []
    if refused := trial.inputs_refused:
        more = f"; and {len(refused) - _MOST_REFUSED:,} more" if len(refused) > _MOST_REFUSED else ""
        sentences.append(f"It refused {'; '.join(refused[:_MOST_REFUSED])}{more}.")
    if trial.inputs_prepared:
        sentences.append(f"It ignores {', '.join(trial.inputs_prepared)}, as if prepared beforehand.")
    return " ".join(sentences) or None


def _in_words(array: GivenArray) -> str:
    text = f"{array.name} is built as {array.dtype} {array.shape}"
    values = [words.figure(each) if isinstance(each, float) else str(each) for each in array.values or ()]
    return f"{text}: {', '.join(values)}" if values else text
