"""A result that holds checks and no times."""

import csv
import io
import json
from xml.etree import ElementTree

import pytest

from qsabench import read_result
from qsabench.base.errors import InputError
from qsabench.result.schema import Result
from qsabench.result.trial import Counterexample, GivenArray, Trial
from qsabench.result.write import to_bytes
from tests.commands import call

COMMAND = f"qsabench check {'long/' * 20}bench.py --set cols=1 --filter 'op/wrong[cols=1]'"
ARRAY = GivenArray(name="inputs[0]", shape=[2, 1], dtype="float32", values=[0.5, "nan"])
RIGHT = Trial(
    id="op/right[cols=64]",
    group="op",
    variant="right",
    status="ok",
    inputs_checked=["the given inputs"],
    inputs_refused=["cols=1"],
    sizes_checked=["cols=32"],
)
WRONG = Trial(
    id="op/wrong[cols=64]",
    group="op",
    variant="wrong",
    status="mismatch",
    error="With cols=1: output differs.",
    counterexample=Counterexample(input="the given inputs", command=COMMAND, arrays=[ARRAY]),
)


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "saved.json").write_bytes(to_bytes(Result(timed=False, trials=[RIGHT, WRONG])))
    return tmp_path / "saved.json"


def test_every_format_has_the_command(saved, capfd):
    def shown(name):
        assert call("report", saved, "--format", name) == 1
        return capfd.readouterr().out

    table = shown("table")
    assert f"  {COMMAND}" in table.splitlines()
    for text in ("It refused cols=1.", "float32 [2, 1]: 0.500, nan", "Nothing was timed."):
        assert text in table
    assert "speedup" not in table and "clock" not in table
    assert COMMAND in shown("markdown")
    assert COMMAND.replace("'", "&#39;") in shown("html")
    assert [row["command"] for row in csv.DictReader(io.StringIO(shown("csv")))] == ["", COMMAND]
    assert COMMAND in "".join(ElementTree.fromstring(shown("junit")).itertext())
    assert json.loads(shown("json"))["timed"] is False
    assert json.loads(shown("action")) == []


def test_it_is_read_whole_and_as_one_trial(saved):
    assert read_result(saved).trials == [RIGHT, WRONG]
    saved.write_text(RIGHT.model_dump_json())
    assert read_result(saved).trials == [RIGHT]


def test_compare_says_that_it_holds_no_times(saved):
    with pytest.raises(InputError, match=r"saved\.json holds no times"):
        call("compare", saved, saved)
