import pytest

from qsabench.report.of_comparison import report_of_comparison
from qsabench.report.of_result import report_of_result
from qsabench.result.compare import Rules, compare
from qsabench.result.read import read_result
from qsabench.result.runs import read_runs
from tests.report.awkward import awkward_result
from tests.result.made import save


@pytest.fixture
def report_of(tmp_path):
    return lambda document: report_of_result(read_result(save(tmp_path / "result.json", document)))


@pytest.fixture(params=["result", "comparison"])
def awkward(request, tmp_path, report_of):
    """A report in which all text that a user controls looks like markup."""
    if request.param == "result":
        return report_of(awkward_result())
    runs = read_runs(save(tmp_path / "<b>.json", awkward_result()))
    return report_of_comparison(compare(runs, runs, Rules(gate=True)))
