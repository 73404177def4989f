"""A report as one HTML page that needs no other file and runs no script, or as a part of a notebook."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from qsabench.report import plots
from qsabench.report.model import Report, ReportSection
from qsabench.report.of_quality import qualities_of
from qsabench.report.pictures import ShownImage, images_of
from qsabench.report.text import printable
from qsabench.result.quality import Picture
from qsabench.result.schema import Result

# Nobody reads thousands of plots.
MOST_ROWS_PLOTTED = 200
MOST_SAMPLE_PLOTS = 80
_MOST_SECTIONS_PLOTTED = 20
_MOST_SAMPLE_PLOTS_IN_A_CELL = 2


def render(report: Report) -> str:
    return _filled("page.html", report, MOST_SAMPLE_PLOTS)


def render_cell(report: Report) -> str:
    """The page's body without the environment. It has no style sheet, which would change the notebook's."""
    is_small = sum(1 for _ in report.rows()) <= _MOST_SAMPLE_PLOTS_IN_A_CELL
    return _filled("findings.html", report, _MOST_SAMPLE_PLOTS_IN_A_CELL if is_small else 0)


def _filled(template: str, report: Report, most_samples: int) -> str:
    sections, pictured = [], _pictures(report)
    for index, section in enumerate([*report.tables(), *report.listings]):
        timed = [row for row in section.rows if row.ratio is not None]
        shown = timed[:MOST_ROWS_PLOTTED] if index < _MOST_SECTIONS_PLOTTED else []
        figures = {}
        if shown:
            figures["forest"] = plots.forest(shown, report.threshold, report.ratio_label)
            if heat := plots.heat_map(shown, report.ratio_label):
                figures["heat-map"] = heat
        pictures = [(row, *pictured[row.id]) for row in section.rows if row.id in pictured]
        sections.append((section, figures, _charts(section), pictures, len(timed) - len(shown)))
    sampled = [row for row in report.rows() if row.series]
    samples = [(row, plots.samples(row, report.series_labels)) for row in sampled[:most_samples]]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    page = environment.get_template(template).render(
        report=report, sections=sections, samples=samples, unsampled=len(sampled) - len(samples)
    )
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _charts(section: ReportSection) -> list[tuple[str, Markup]]:
    return [(each.title, plots.chart(each)) for each in section.charts[:MOST_ROWS_PLOTTED]]


def _pictures(report: Report) -> dict[str, tuple[Picture, list[ShownImage]]]:
    qualities = qualities_of(report.saved) if isinstance(report.saved, Result) else {}
    found = [(name, each.picture) for name, each in qualities.items() if each.picture]
    return {name: (picture, images_of(picture)) for name, picture in found[:MOST_SAMPLE_PLOTS]}


def _printable(value: object) -> object:
    return printable(value) if type(value) is str else value
