"""A report format is one new file and one line that registers it."""

import shutil

from tests.conftest import ROOT
from tests.result.made import result, save, trial

LAST = '    ACTION = "action", "exports", "to_action"\n'


def test_a_file_and_a_line_add_a_format(cli):
    # `python -m` finds this copy first, because it is in the working folder.
    report = shutil.copytree(ROOT / "qsabench", cli.folder / "qsabench") / "report"
    (report / "fake.py").write_text(
        "def render(report):\n    return ' '.join(f'{row.id}={row.word}' for row in report.rows())\n"
    )
    registry = report / "formats.py"
    registry.write_text(registry.read_text().replace(LAST, LAST + '    FAKE = "fake", "fake", "render"\n'))

    save(cli.folder / "r.json", result(trial()))
    assert cli("report", "r.json", "--format", "fake").stdout == "op/fused=faster"
    assert "table|json|markdown|csv|html|junit|action|fake" in cli("report", "--help").stdout
