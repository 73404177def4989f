"""What a command leaves in a log: no workflow commands, and each warning once."""

import json
import re

import pytest

from qsabench.cli.actions_log import defused
from qsabench.report.model import warnings_once
from qsabench.result.trial import Caution
from tests.gate.repository import WIDE, Repository

COMMAND = re.compile(r"^\s*::|##\[", re.MULTILINE)
NOISY = """
    import warnings
    import numpy as np, qsabench

    print("::notice::printed")
    warnings.warn("an old flag")

    def raises(x):
        raise ValueError("the compiler said\\n::error::raised ##[error]raised")

    @qsabench.benchmark("::group::name")
    def b():
        candidates = {"##[debug]": raises, "ok": np.tanh}
        return qsabench.Case(inputs=(np.ones(4),), control=np.tanh, candidates=candidates)
"""


@pytest.mark.parametrize("text", ["::a::b", ":::a::b", "x\n \u00a0::a::b", "x\r::a::b", "x ###[a]b"])
def test_no_command_is_left(text):
    assert not COMMAND.search(defused(text).replace("\r", "\n"))
    assert json.loads(defused(json.dumps({text: [text]}, indent=1))) == {text: [text]}


def test_other_text_is_left_alone():
    assert defused("std::vector ## [a]\n: x") == "std::vector ## [a]\n: x"


def test_a_gate_s_log(tmp_path):
    repository = Repository(tmp_path, {"bench.py": NOISY})
    options = {"env": {"GITHUB_ACTIONS": "true"}}
    gate = (
        "gate",
        "bench.py",
        "--base",
        "HEAD",
        *WIDE,
        "--setup",
        "echo ::warning::built",
        "--out",
        "g.json",
    )
    done = repository(*gate, "--format", "json", code=1, **options)
    assert json.loads(done.stdout) == json.loads((repository.folder / "g.json").read_bytes())
    assert done.stderr.count("UserWarning: an old flag") == done.stderr.count("notice::printed") == 1
    assert "\n: :warning::built\n" in done.stderr
    others = [
        repository("report", "g.json", "--format", name, code=1, **options) for name in ("table", "csv")
    ]
    assert not any(COMMAND.search(each.stdout + each.stderr) for each in (done, *others))


def test_a_warning_is_given_once():
    def stalls(percent):
        return Caution(code="stalls", message=f"It stalls by {percent}%.")

    battery, outputs = (
        Caution(code="battery", message="Plug in."),
        [Caution(code="o", message=n) for n in "01"],
    )
    found = warnings_once(
        [battery] * 2, {"a": [battery, stalls(120), stalls(120)], "b": [stalls(9), *outputs]}
    )
    assert [(each.message, list(each.ids)) for each in found] == [
        ("Plug in.", []),
        ("It stalls by 9% to 120%.", ["a", "b"]),
        ("0", ["b"]),
        ("1", ["b"]),
    ]
