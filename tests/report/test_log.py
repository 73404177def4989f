"""What a command leaves in a log: no workflow commands, and each warning once."""

import json
import re

import pytest

from qsabench.cli.actions_log import defused
from qsabench.report.model import warnings_once
from qsabench.result.trial import Caution
from qsabench.result.warnings import Battery, Drift, ZeroOutput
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
    def stored(warning):
        return Caution.model_validate_json(warning.model_dump_json(include=set(Caution.model_fields)))

    drifts = [stored(Drift(change=change)) for change in (1.2, -0.15)]
    others = [ZeroOutput(paths=[name]) for name in "xy"]
    found = warnings_once(
        [Battery()] * 2, {"a": [Battery(), drifts[0], drifts[0]], "b": [drifts[1], *others]}
    )
    assert [(each.word, list(each.ids)) for each in found] == [
        ("battery", []),
        ("drift", ["a", "b"]),
        ("zero_output", ["b"]),
        ("zero_output", ["b"]),
    ]
    assert "changed by -15% to +120% during" in found[1].message
    assert [each.message for each in found[2:]] == [each.message for each in others]


@pytest.mark.parametrize("figures", [{}, {"change": "much"}, {"rate": 0.5}, {"change": 0.5, "more": 1.0}])
def test_a_warning_of_another_release_keeps_its_message(figures):
    warning = Caution(code="drift", message="The machine ran {slower}.", figures=figures)
    (found,) = warnings_once([], {"a": [warning], "b": [warning]})
    assert (found.message, found.ids) == (warning.message, ["a", "b"])
