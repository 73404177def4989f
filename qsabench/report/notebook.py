"""What a notebook shows of a timing, a trial or a result."""

from dataclasses import replace

from markupsafe import Markup

from qsabench.report import page, plots
from qsabench.report.model import ReportRow
from qsabench.report.of_saved import report_of_saved
from qsabench.report.text import one_line
from qsabench.result.alone import SoloTiming
from qsabench.result.schema import Result
from qsabench.result.trial import Trial


def render(shown: SoloTiming | Trial | Result) -> str:
    if isinstance(shown, SoloTiming):
        series = {shown.name: (range(len(shown.samples_ms)), shown.samples_ms)}
        row = ReportRow(shown.name, "", "", "ok", {}, {}, series=series)
        figure = plots.samples(row, ("sample, in run order", "ms"))
        return str(Markup("<p>{}</p>{}").format(one_line(str(shown)), figure))
    if isinstance(shown, Result):
        return page.render_cell(report_of_saved(shown))
    # A trial knows neither its machine nor its threshold.
    report = report_of_saved(Result(trials=[shown], timed=shown.status != "ok" or bool(shown.verdict)))
    return page.render_cell(replace(report, hardware="", legend="", threshold=0, conclusion=shown.id))
