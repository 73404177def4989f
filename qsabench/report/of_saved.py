"""Choosing the report for what was saved."""

from qsabench.report.model import Report
from qsabench.report.of_check import report_of_check
from qsabench.report.of_comparison import report_of_comparison
from qsabench.report.of_profile import report_of_profile
from qsabench.report.of_quality import report_of_quality
from qsabench.report.of_result import report_of_result
from qsabench.report.of_tuning import report_of_tuning
from qsabench.result.profile import Profile
from qsabench.result.quality import quality_of
from qsabench.result.schema import Result
from qsabench.result.tuning import tuning_of
from qsabench.result.write import Saved


def report_of_saved(saved: Saved) -> Report:
    if isinstance(saved, Profile):
        return report_of_profile(saved)
    if not isinstance(saved, Result):
        return report_of_comparison(saved)
    report, tuning = report_of_result(saved), tuning_of(saved)
    if not saved.timed:
        return report_of_check(report, saved)
    if any(map(quality_of, saved.trials)):
        return report_of_quality(report, saved)
    return report_of_tuning(report, saved, tuning) if tuning else report
