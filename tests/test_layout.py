"""What import-linter cannot hold."""

import ast
import subprocess
import sys
from collections import Counter

from tests.conftest import ROOT


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for path in (ROOT / "qsabench").rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_a_command_s_own_process_does_not_load_mlx():
    jobs = ["run", "gate.gate", "tune.tune", "golden.check", "golden.record", "calibrate.calibrate"]
    jobs += ["doctor", "check.check"]
    code = (
        "".join(f"import qsabench.jobs.{job}\n" for job in jobs) + "import sys; print('mlx' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"
