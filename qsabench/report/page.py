"""A report as one HTML page that needs no other file and runs no script."""

import importlib.util
from pathlib import Path

import jinja2

from qsabench.base.errors import missing_extra
from qsabench.report.model import Report
from qsabench.report.text import printable

# Drawing takes a twentieth of a second a plot, and nobody reads thousands.
MOST_ROWS_PLOTTED = 200
MOST_SAMPLE_PLOTS = 80
_MOST_SECTIONS_PLOTTED = 20


def check_available() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise missing_extra("--format html", "plot")


def render(report: Report) -> str:
    check_available()
    from qsabench.report import plots

    sections = []
    for index, section in enumerate(report.tables()):
        timed = [row for row in section.rows if row.ratio is not None]
        shown = timed[:MOST_ROWS_PLOTTED] if index < _MOST_SECTIONS_PLOTTED else []
        figures = {}
        if shown:
            figures["forest"] = plots.forest(shown, report.threshold, report.ratio_label)
            if heat := plots.heat_map(shown, report.ratio_label):
                figures["heat-map"] = heat
        sections.append((section, figures, len(timed) - len(shown)))
    sections += [(section, {}, 0) for section in report.listings]
    sampled = [row for row in report.rows() if row.series]
    samples = [(row, plots.samples(row, report.series_labels)) for row in sampled[:MOST_SAMPLE_PLOTS]]

    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_printable
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    page = template.render(
        report=report, sections=sections, samples=samples, unsampled=len(sampled) - len(samples)
    )
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _printable(value: object) -> object:
    return printable(value) if type(value) is str else value
